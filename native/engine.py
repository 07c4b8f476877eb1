"""One thread that owns the model and steps the scheduler."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from tapster.native.backend import CachedChat, ModelInfo, Report
from tapster.native.chores import Chores
from tapster.native.errors import SHUTTING_DOWN, EngineError, Unavailable
from tapster.native.job import Emit, Job
from tapster.native.loader import Loaded, load
from tapster.native.prompt import encode
from tapster.native.request import Request
from tapster.native.scheduler import Scheduler
from tapster.native.settings import EngineSpec

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, spec: EngineSpec, report: Report) -> None:
        """Returns once the model is loaded, or raises `StartupError`."""
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._closed = False
        self._heals = spec.cache.heal
        loading: Future[Loaded] = Future()

        def run() -> None:
            with ExitStack() as cleanup:
                try:
                    loading.set_result(load(spec, cleanup, report))
                except Exception as error:
                    loading.set_exception(error)
                else:
                    self._serve(loading.result().scheduler)

        self._thread = threading.Thread(target=run, name="tapster-engine", daemon=True)
        self._thread.start()
        loaded = loading.result()
        self._scheduler = loaded.scheduler
        self._vocabulary = vocabulary = loaded.vocabulary
        self.info = ModelInfo(
            name=spec.name,
            context=loaded.scheduler.cache.capacity,
            parallel=spec.settings.parallel,
            chat_template=loaded.chat_template,
            bos=vocabulary.spelling(vocabulary.bos),
            eos=vocabulary.spelling(vocabulary.eos),
            control_spellings=tuple(map(vocabulary.spelling, sorted(vocabulary.controls))),
        )

    def close(self) -> None:
        """Fails unfinished replies, writes the cache to disk and frees the model."""
        self._closed = True
        self._inbox.put(None)
        self._thread.join()

    def _serve(self, scheduler: Scheduler) -> None:
        chores = Chores(scheduler.cache, lambda: not self._inbox.empty(), heal=self._heals)
        pause: float | None = None
        last_busy = time.monotonic()
        while self._receive(pause):
            try:
                if scheduler.busy:
                    scheduler.step()
                    pause, last_busy = 0, time.monotonic()
                else:
                    pause = chores.do_one(time.monotonic() - last_busy)
            except Exception as error:
                # Whatever it was, the callers must hear of it and the next request must work.
                log.exception("The engine failed and emptied its pool.")
                scheduler.fail_running(EngineError(f"The engine failed: {error}"))
                pause = 0 if scheduler.busy else None
        scheduler.stop_all(Unavailable(SHUTTING_DOWN))
        while scheduler.cache.write_next_entry():
            pass

    def _receive(self, pause: float | None) -> bool:
        with suppress(queue.Empty):
            while (action := self._inbox.get(timeout=pause)) is not None:
                action()
                pause = 0
            return False
        return True

    def submit(self, request: Request, emit: Emit) -> Job:
        """`emit` is called on the engine's thread."""
        if self._closed:
            raise Unavailable(SHUTTING_DOWN)
        job = Job(request, self._vocabulary, self.info.context, emit)
        self._inbox.put(lambda: self._scheduler.waiting.append(job))
        return job

    def forget(self, owner: str) -> None:
        forgotten = threading.Event()
        self._inbox.put(lambda: self._scheduler.forget(owner))
        self._inbox.put(forgotten.set)
        forgotten.wait()

    def cached_chats(self) -> tuple[CachedChat, ...]:
        """Newest first. Read from outside the engine's thread, so that it never waits."""
        return tuple(
            CachedChat(len(entry.tokens), entry.exact, tier.name)
            for entry, tier in self._scheduler.cache.store.placed()
            if not entry.superseded
        )

    def tokenize(self, text: str, add_bos: bool, parse_special: bool) -> list[int]:
        return encode([text], self._vocabulary, add_bos=add_bos, parse_special=parse_special)

    def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        self._vocabulary.check(tokens, "tokens")
        return list(map(self._vocabulary.piece, tokens))
