"""One thread that owns the model and steps the scheduler."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import groupby

from tapster.native.backend import CachedChat, Forgetting, ModelInfo, ReportProgress
from tapster.native.cache.healing import Healer
from tapster.native.engine.foresight import Foresight
from tapster.native.engine.idle_work import IdleWork
from tapster.native.engine.job import Job
from tapster.native.engine.job_maker import JobMaker
from tapster.native.engine.prober import Prober
from tapster.native.engine.prompt import encode, forget_texts
from tapster.native.engine.scheduler import Scheduler
from tapster.native.engine.speculator import Speculator
from tapster.native.engine.splice_policy import SplicePolicy
from tapster.native.errors import SHUTTING_DOWN, EngineError, Unavailable
from tapster.native.events import EventSink
from tapster.native.fidelity.cases import LEAST_CONTEXT, Turns
from tapster.native.loading.loader import Loaded, load
from tapster.native.request import CacheMode, EngineRequest
from tapster.native.settings import EngineSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Order:
    """Something to do on the engine's thread."""

    carry_out: Callable[[IdleWork], object]
    done: threading.Event = field(default_factory=threading.Event)


def assemble(
    loaded: Loaded, spec: EngineSpec, interrupted: Callable[[], bool]
) -> tuple[Scheduler, IdleWork, JobMaker]:
    cache, audit, settings = loaded.cache, loaded.audit, spec.cache
    policy = SplicePolicy(settings.mode, loaded.splice_ban, audit, settings.noticed_seconds)
    speculator = None
    if spec.settings.speculate != "off" and spec.settings.draft_max:
        is_on_gpu = any(loaded.fit.placement.layers)
        speculator = Speculator(cache, loaded.drafter, spec.settings.draft_max, is_on_gpu=is_on_gpu)
    scheduler = Scheduler(cache, spec.settings.parallel, policy, speculator, interrupted)
    jobs = JobMaker(loaded.vocabulary, cache.capacity, policy, spec.adapters, cache.pool.gallery)
    idle_work = IdleWork(
        scheduler,
        interrupted,
        Foresight(scheduler, jobs),
        Healer(cache, audit) if settings.heal else None,
        Prober(cache, loaded.vocabulary, audit, interrupted),
        settings.idle_seconds,
    )
    return scheduler, idle_work, jobs


class Engine:
    def __init__(self, spec: EngineSpec, report: ReportProgress) -> None:
        """Returns once the model is loaded, or raises `StartupError`."""
        # None asks the thread to end.
        self._inbox: queue.SimpleQueue[Job | _Order | None] = queue.SimpleQueue()
        self._closed = False
        loading: Future[Loaded] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(spec, report, loading), name="tapster-engine", daemon=True
        )
        self._thread.start()
        loaded = loading.result()
        self._cache, self.audit = loaded.cache, loaded.audit
        placement = loaded.fit.placement
        self._gpu_layers = f"{sum(placement.layers)} of {loaded.fit.total_layers}"
        self._vocabulary = vocabulary = loaded.vocabulary
        can_be_probed = loaded.splice_ban is None and loaded.cache.capacity >= LEAST_CONTEXT
        self.info = ModelInfo(
            name=spec.name,
            context=loaded.cache.capacity,
            parallel=spec.settings.parallel,
            chat_template=loaded.chat_template,
            bos=vocabulary.spelling(vocabulary.bos),
            eos=vocabulary.spelling(vocabulary.eos),
            control_spellings=tuple(map(vocabulary.spelling, sorted(vocabulary.controls))),
            sampling=loaded.sampling,
            cache_mode=spec.cache.mode,
            wants_probe=can_be_probed and spec.cache.mode == "auto",
            sees_pictures=loaded.cache.pool.gallery is not None,
            adapters=tuple((file.name, file.scale) for file in spec.adapters),
        )

    def _run(self, spec: EngineSpec, report: ReportProgress, loading: Future[Loaded]) -> None:
        with ExitStack() as cleanup:
            try:
                loaded = load(spec, cleanup, report)
                scheduler, idle_work, self._jobs = assemble(loaded, spec, self._has_mail)
            except Exception as error:
                loading.set_exception(error)
                return
            self._speculator, self.prober = scheduler.speculator, idle_work.prober
            loading.set_result(loaded)
            self._serve(scheduler, idle_work)

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        speculation = self._speculator.summary if self._speculator else "off"
        return (
            ("Layers on the GPU", self._gpu_layers),
            *self._cache.payoff.facts,
            ("Speculation", speculation),
        )

    def _has_mail(self) -> bool:
        return not self._inbox.empty()

    def close(self) -> None:
        """Fails unfinished replies, writes the cache to disk and frees the model."""
        self._closed = True
        self._inbox.put(None)
        self._thread.join()

    def _serve(self, scheduler: Scheduler, idle_work: IdleWork) -> None:
        pause: float | None = 0
        last_busy = time.monotonic()
        while self._receive(scheduler, idle_work, pause):
            try:
                if scheduler.busy:
                    scheduler.step()
                    pause, last_busy = 0, time.monotonic()
                else:
                    pause = idle_work.step(time.monotonic() - last_busy)
            except Exception as error:
                # Whatever it was, the callers must hear of it and the next request must work.
                log.exception("The engine failed and emptied its pool.")
                scheduler.fail_running(EngineError(f"The engine failed: {error}"))
                pause = 0 if scheduler.busy else None
        scheduler.stop_all(Unavailable(SHUTTING_DOWN))
        scheduler.cache.store.finish_writing()
        while scheduler.cache.write_next_entry():
            scheduler.cache.store.finish_writing()

    def _receive(self, scheduler: Scheduler, idle_work: IdleWork, pause: float | None) -> bool:
        """Waits up to `pause` seconds, then empties the inbox. False once the engine must end."""
        with suppress(queue.Empty):
            while True:
                mail = self._inbox.get(timeout=pause)
                match mail:
                    case None:
                        idle_work.give_way()
                        return False
                    case Job() as job:
                        idle_work.admit(job)
                    case _Order(carry_out, done):
                        idle_work.give_way()
                        carry_out(idle_work)
                        done.set()
                pause = 0
        return True

    def submit(self, request: EngineRequest, events: EventSink) -> Job:
        """The events are appended on the engine's thread."""
        if self._closed:
            raise Unavailable(SHUTTING_DOWN)
        job = self._jobs.make(request, events)
        self._inbox.put(job)
        return job

    def _order(self, carry_out: Callable[[IdleWork], object]) -> None:
        self._inbox.put(order := _Order(carry_out))
        order.done.wait()

    def forget(self, forgetting: Forgetting) -> None:
        self._order(lambda idle_work: idle_work.forget(forgetting))
        self._cache.store.finish_writing()
        forget_texts()

    def start_probe(self, turns: Turns) -> None:
        """It runs in idle time, as far as the model's record lacks it."""
        self._order(lambda idle_work: setattr(idle_work.prober, "turns", turns))

    def splices_cuts(self, mode: CacheMode) -> bool:
        return self._jobs.policy.splices_cuts(mode)

    def cached_chats(self) -> tuple[CachedChat, ...]:
        """Newest first. Read from outside the engine's thread, so that it never waits."""
        return tuple(
            CachedChat(len(entry.tokens), entry.exact, tier.name)
            for entry, tier in self._cache.store.placed()
            if not (entry.superseded or entry.is_retracted) and entry.purpose != "guess"
        )

    def tokenize(self, text: str, add_bos: bool, parse_special: bool) -> list[int]:
        return encode([text], self._vocabulary, add_bos=add_bos, parse_special=parse_special)

    def count_with_pictures(self, text: str, add_bos: bool) -> int:
        gallery = self._cache.pool.gallery
        marks = gallery.stand_ins(text) if gallery else None
        return len(encode([text], self._vocabulary, add_bos=add_bos, marks=marks))

    def prompt_text(self, job: Job) -> str:
        tokens, piece = job.prompt.tokens.tolist(), self._vocabulary.piece
        parts = (
            b"[picture]" if is_picture else b"".join(map(piece, run))
            for is_picture, run in groupby(tokens, lambda token: token < 0)
        )
        return b"".join(parts).decode(errors="replace")

    def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        self._vocabulary.check(tokens, "tokens")
        return list(map(self._vocabulary.piece, tokens))
