"""The local backend: one thread that owns the model and steps the scheduler."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

from tapster.native.backend import ModelInfo
from tapster.native.chores import Chores
from tapster.native.errors import EngineError, TapsterError, Unavailable
from tapster.native.events import Event
from tapster.native.job import Emit, Job
from tapster.native.loader import Loaded, load
from tapster.native.prompt import encode
from tapster.native.request import Request
from tapster.native.scheduler import Scheduler
from tapster.native.settings import CacheSettings, ModelSettings

log = logging.getLogger(__name__)

_SHUTTING_DOWN = "Tapster is shutting down."


class Engine:
    def __init__(
        self,
        path: Path,
        name: str,
        settings: ModelSettings,
        cache_settings: CacheSettings,
        cache_folder: Path | None = None,
    ) -> None:
        """Returns once the model is loaded, or raises `StartupError`."""
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._closed = False
        self._heals = cache_settings.heal
        loading: Future[Loaded] = Future()

        def run() -> None:
            with ExitStack() as cleanup:
                try:
                    loading.set_result(load(path, settings, cache_settings, cache_folder, cleanup))
                except Exception as error:
                    loading.set_exception(error)
                else:
                    self._serve(loading.result().scheduler)

        self._thread = threading.Thread(target=run, name="tapster-engine", daemon=True)
        self._thread.start()
        loaded = loading.result()
        self._vocabulary = vocabulary = loaded.vocabulary
        self.info = ModelInfo(
            name=name,
            context=loaded.scheduler.cache.capacity,
            parallel=settings.parallel,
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
        while self._receive(scheduler, pause):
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
        scheduler.stop_all(Unavailable(_SHUTTING_DOWN))
        while scheduler.cache.write_next_entry():
            pass

    def _receive(self, scheduler: Scheduler, pause: float | None) -> bool:
        with suppress(queue.Empty):
            while (job := self._inbox.get(timeout=pause)) is not None:
                scheduler.waiting.append(job)
                pause = 0
            return False
        return True

    def submit(self, request: Request, emit: Emit) -> Job:
        """`emit` is called on the engine's thread."""
        if self._closed:
            raise Unavailable(_SHUTTING_DOWN)
        job = Job(request, self._vocabulary, self.info.context, emit)
        self._inbox.put(job)
        return job

    async def start(self, request: Request) -> "LocalGeneration":
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event | TapsterError] = asyncio.Queue()

        def emit(event: Event | TapsterError) -> None:
            # A closed loop means that nobody is listening any more.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(events.put_nowait, event)

        return LocalGeneration(self, await asyncio.to_thread(self.submit, request, emit), events)

    async def tokenize(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        return await asyncio.to_thread(
            encode, [text], self._vocabulary, add_bos=add_bos, parse_special=parse_special
        )

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return b"".join(await self.pieces(tokens)).decode(errors="replace")

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        self._vocabulary.check(tokens, "tokens")
        return await asyncio.to_thread(list, map(self._vocabulary.piece, tokens))


class LocalGeneration:
    def __init__(
        self, engine: Engine, job: Job, events: asyncio.Queue[Event | TapsterError]
    ) -> None:
        self._engine = engine
        self._job = job
        self._events = events

    async def prompt_text(self) -> str:
        return await self._engine.detokenize(self._job.prompt.tokens.tolist())

    async def next_event(self) -> Event:
        event = await self._events.get()
        if isinstance(event, TapsterError):
            raise event
        return event

    def cancel(self) -> None:
        self._job.cancelled = True
