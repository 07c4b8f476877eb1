"""The one queue of what the engine does while no request is waiting.

Saving comes first, as every next request needs it. Then come the guesses and a spare swipe, the
likelier first, which are quick; then healing, which is slow; then the self-check, unless splicing
waits for it; and much later, writing to disk.
"""

import time
from collections.abc import Callable

from tapster.native.backend import Forgetting
from tapster.native.cache.entry import Entry
from tapster.native.cache.healing import Healer
from tapster.native.engine.foresight import Foresight
from tapster.native.engine.job import Job
from tapster.native.engine.prober import Prober
from tapster.native.engine.scheduler import Scheduler
from tapster.native.libllama.padding import FAST_BATCH

# Group chats and scripts send their next request at once; idle work would only get in the way.
HEAL_AFTER_SECONDS = 0.2
WRITE_AFTER_SECONDS = 300.0
_DISK_POLL_SECONDS = 0.2


class IdleWork:
    def __init__(
        self,
        scheduler: Scheduler,
        interrupted: Callable[[], bool],
        foresight: Foresight,
        healer: Healer | None,
        prober: Prober,
        most_seconds: float | None,
    ) -> None:
        """`most_seconds` limits the evaluating that follows each request."""
        self._scheduler, self._cache, self._interrupted = scheduler, scheduler.cache, interrupted
        self._foresight, self._healer, self.prober = foresight, healer, prober
        self._most_seconds, self._spent_seconds = most_seconds, 0.0

    def step(self, idle_seconds: float) -> float | None:
        """Returns the seconds until there is more to do, or None if there never will be."""
        is_pool_free = not (self._scheduler.running or self.prober.is_running)
        if is_pool_free and (self._cache.read_latest() or self._cache.save_next_block()):
            return 0
        if idle_seconds < HEAL_AFTER_SECONDS:
            return HEAL_AFTER_SECONDS - idle_seconds
        if self.prober.is_urgent and not self._scheduler.running and self.prober.step():
            return 0
        if self._most_seconds is None or self._spent_seconds < self._most_seconds:
            started = time.perf_counter()
            is_probing = self.prober.is_running
            has_worked = not is_probing and (self._foresight.step() or self._evaluate())
            has_worked = has_worked or self.prober.step()
            self._spent_seconds += time.perf_counter() - started
            if has_worked:
                return 0
        self.give_way()
        self._scheduler.answered.clear()
        if idle_seconds < WRITE_AFTER_SECONDS:
            return WRITE_AFTER_SECONDS - idle_seconds
        if self._cache.store.is_writing:
            return _DISK_POLL_SECONDS
        return 0 if self._cache.write_next_entry() else None

    def _evaluate(self) -> bool:
        guesser, swipe = self._foresight.guesser, self._foresight.swipe
        quick = (swipe, guesser) if self._foresight.is_swipe_likelier else (guesser, swipe)
        if any(work.step() for work in quick if work):
            return True
        if self._healer and (chat := self._healer.next_chat()):
            if guesser:
                guesser.needs_renewal = True
            return self._heal(self._healer, chat)
        if guesser is None:
            return False
        if self._healer and guesser.needs_renewal:
            guesser.renew()
            return True
        for guess in guesser.worth_healing:
            if self._healer and self._healer.is_due(guess):
                return self._heal(self._healer, guess)
        return guesser.settle()

    def _heal(self, healer: Healer, entry: Entry) -> bool:
        pace, started = self._scheduler.idle_pace, time.perf_counter()
        healed = healer.heal(pace.tokens, self._interrupted, entry)
        # The audit's steps of one token say nothing of the pace.
        if healed >= FAST_BATCH:
            pace.record(healed, time.perf_counter() - started)
        return True

    def admit(self, job: Job) -> None:
        """Answers it with what was written ahead, or makes way for it and queues it."""
        self._spent_seconds = 0
        is_answered = self._foresight.answer(job)
        self.give_way()
        if not is_answered:
            self._scheduler.waiting.append(job)

    def give_way(self) -> None:
        """Call it before anything else uses the cache."""
        self._foresight.give_way()
        self.prober.give_way()

    def forget(self, forgetting: Forgetting) -> None:
        self.give_way()
        self._foresight.forget(forgetting)
        self._scheduler.forget(forgetting)
