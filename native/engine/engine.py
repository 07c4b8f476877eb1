"""One thread that owns the model and steps the scheduler."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from typing import TypeVar

import psutil

from tapster.native.adapters import adapters_in_force
from tapster.native.backend import CachedChat, Forgetting, ModelInfo, ReportProgress, Status
from tapster.native.cache.healing import Healer
from tapster.native.cache.planning.costs import describe
from tapster.native.engine.budget import Budget
from tapster.native.engine.job import Job
from tapster.native.engine.prober import Prober
from tapster.native.engine.prompt import encode, forget_texts
from tapster.native.engine.scheduler import Scheduler
from tapster.native.engine.speculator import Speculator
from tapster.native.engine.splice_policy import SplicePolicy
from tapster.native.engine.upkeep import HEAL_AFTER_SECONDS, Upkeep
from tapster.native.errors import SHUTTING_DOWN, EngineError, Unavailable
from tapster.native.events import EventSink
from tapster.native.fidelity.cases import LEAST_CONTEXT, Turns
from tapster.native.loading.loader import Loaded, load
from tapster.native.memory import MIB
from tapster.native.request import CacheMode, EngineRequest
from tapster.native.settings import EngineSpec

log = logging.getLogger(__name__)

# Its sender may have another background request, and healing would take the pool from that.
_LINGER_SECONDS = 0.05

Result = TypeVar("Result")


def assemble(
    loaded: Loaded, spec: EngineSpec, interrupted: Callable[[], bool]
) -> tuple[Scheduler, Upkeep]:
    cache, audit, settings = loaded.cache, loaded.audit, spec.cache
    policy = SplicePolicy(settings.mode, loaded.splice_ban, audit, settings.noticed_seconds)
    cache.pool.is_priced, speculator = settings.noticed_seconds > 0, None
    if spec.settings.speculate != "off" and spec.settings.draft_max:
        is_on_gpu = cache.pool.context.is_on_gpu
        speculator = Speculator(cache, loaded.drafter, spec.settings.draft_max, is_on_gpu=is_on_gpu)
    budget = Budget(settings.idle_seconds)
    parallel = loaded.fit.placement.parallel
    scheduler = Scheduler(cache, parallel, policy, speculator, budget, interrupted)
    healer = Healer(cache, audit) if settings.heal else None
    prober = Prober(cache, loaded.vocabulary, audit, interrupted)
    return scheduler, Upkeep(scheduler, interrupted, healer, prober)


class Engine:
    def __init__(self, spec: EngineSpec, report: ReportProgress) -> None:
        """Returns once the model is loaded, or raises `StartupError`."""
        # What is to be done on the engine's thread. None asks it to end.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._adapter_files, self._closed = spec.adapters, False
        loading: Future[Loaded] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(spec, report, loading), name="tapster-engine", daemon=True
        )
        self._thread.start()
        loaded = loading.result()
        self._cache, self._audit = loaded.cache, loaded.audit
        placement = loaded.fit.placement
        self._fit = loaded.fit
        self._vocabulary = vocabulary = loaded.vocabulary
        can_be_probed = loaded.splice_ban is None and loaded.cache.capacity >= LEAST_CONTEXT
        self.info = ModelInfo(
            name=spec.name,
            context=loaded.cache.capacity,
            parallel=placement.parallel,
            chat_template=loaded.chat_template,
            bos=vocabulary.spelling(vocabulary.bos),
            eos=vocabulary.spelling(vocabulary.eos),
            control_spellings=tuple(map(vocabulary.spelling, sorted(vocabulary.controls))),
            ending_spellings=tuple(map(vocabulary.spelling, sorted(vocabulary.endings))),
            sampling=loaded.sampling,
            cache_mode=spec.cache.mode,
            wants_probe=can_be_probed and spec.cache.mode == "auto",
            sees_pictures=loaded.cache.pool.gallery is not None,
            adapters=tuple((file.name, file.scale) for file in spec.adapters),
            fit=loaded.fit,
        )

    def _run(self, spec: EngineSpec, report: ReportProgress, loading: Future[Loaded]) -> None:
        with ExitStack() as cleanup:
            try:
                loaded = load(spec, cleanup, report)
                self._scheduler, self._upkeep = assemble(loaded, spec, self._has_mail)
            except Exception as error:
                loading.set_exception(error)
                return
            loading.set_result(loaded)
            self._serve(self._scheduler, self._upkeep)

    def status(self) -> Status:
        """Read from outside the engine's thread, so that it never waits."""
        speculator, budget, audit = self._scheduler.speculator, self._scheduler.budget, self._audit
        facts = (
            ("Layers on the GPU", f"{sum(self._fit.placement.layers)} of {self._fit.total_layers}"),
            ("The model's RAM", f"{psutil.Process().memory_info().rss // MIB:,} MiB"),
            ("Measured speeds", describe(self._cache.pool.timed_costs)),
            ("Drafting tokens", speculator.summary if speculator else "off"),
            ("Replies from moved text", audit.summary),
            ("Read while waiting for you", budget.summary),
        )
        chats = tuple(
            CachedChat(len(entry.tokens), entry.exact, tier.name)
            for entry, tier in self._cache.store.placed()
            if entry.is_current
        )
        failure = self._upkeep.prober.failure
        return Status(facts, chats, audit.drift, audit.probed, failure, budget.spent_tokens)

    def _has_mail(self) -> bool:
        return not self._inbox.empty()

    def close(self) -> None:
        """Fails unfinished replies, writes the cache to disk and frees the model."""
        self._closed = True
        self._inbox.put(None)
        self._thread.join()

    def _serve(self, scheduler: Scheduler, upkeep: Upkeep) -> None:
        pause: float | None = 0
        idle_from = time.monotonic()
        while self._receive(pause):
            try:
                if upkeep.makes_way():
                    head_start = 0 if scheduler.busy else HEAL_AFTER_SECONDS - _LINGER_SECONDS
                    scheduler.step()
                    pause, idle_from = 0, time.monotonic() - head_start
                else:
                    pause = upkeep.work(time.monotonic() - idle_from)
            except Exception as error:
                # Whatever it was, the callers must hear of it and the next request must work.
                log.exception("The engine failed and emptied its pool.")
                scheduler.fail_running(EngineError(f"The engine failed: {error}"))
                pause = 0 if scheduler.waiting else None
        scheduler.stop_all(Unavailable(SHUTTING_DOWN))
        scheduler.cache.store.finish_writing()
        while scheduler.cache.write_next_entry():
            scheduler.cache.store.finish_writing()

    def _receive(self, pause: float | None) -> bool:
        """Waits up to `pause` seconds, then empties the inbox. False once the engine must end."""
        with suppress(queue.Empty):
            while True:
                mail = self._inbox.get(timeout=pause)
                self._upkeep.prober.give_way()
                if mail is None:
                    return False
                mail()
                pause = 0
        return True

    def submit(self, request: EngineRequest, events: EventSink) -> Job:
        """The events are appended on the engine's thread."""
        if self._closed:
            raise Unavailable(SHUTTING_DOWN)
        job = Job(
            request,
            self._vocabulary,
            self._cache.capacity,
            events,
            cuts_in_steps=self._scheduler.policy.cuts_in_steps(request),
            adapters=adapters_in_force(request.lora, self._adapter_files),
            gallery=self._cache.pool.gallery,
        )
        self._inbox.put(partial(self._scheduler.submit, job))
        return job

    def _order(self, work: Callable[[], Result]) -> Result:
        done: Future[Result] = Future()
        self._inbox.put(lambda: done.set_result(work()))
        return done.result()

    def promote(self, seed: int) -> bool:
        return self._order(partial(self._scheduler.promote, seed))

    def forget(self, forgetting: Forgetting) -> None:
        self._order(partial(self._scheduler.forget, forgetting))
        self._cache.store.finish_writing()
        forget_texts()

    def start_probe(self, turns: Turns) -> None:
        """It runs in idle time, as far as the model's record lacks it."""
        self._order(partial(setattr, self._upkeep.prober, "turns", turns))

    def splices_cuts(self, mode: CacheMode) -> bool:
        return self._scheduler.policy.splices_cuts(mode)

    def tokenize(self, text: str, add_bos: bool, parse_special: bool) -> list[int]:
        return encode([text], self._vocabulary, add_bos=add_bos, parse_special=parse_special)

    def count_tokens(self, text: str, add_bos: bool) -> int:
        """Each picture's mark counts as the picture."""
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
