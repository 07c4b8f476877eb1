"""What the engine does while nobody waits for it, and when a background request has its turn."""

import time
from collections.abc import Callable

from tapster.native.cache.entry import Entry
from tapster.native.cache.healing import Healer
from tapster.native.engine.job import Job
from tapster.native.engine.pace import idle_slice
from tapster.native.engine.prober import Prober
from tapster.native.engine.prompt import forget_texts
from tapster.native.engine.scheduler import Scheduler

# Group chats and scripts send their next request at once; idle work would only get in the way.
HEAL_AFTER_SECONDS = 0.2
WRITE_AFTER_SECONDS = 300.0
# A provisional entry may hold text that was never meant to be sent.
PROVISIONAL_SECONDS = 1800.0
_DISK_POLL_SECONDS = 0.2


class Upkeep:
    def __init__(
        self,
        scheduler: Scheduler,
        interrupted: Callable[[], bool],
        healer: Healer | None,
        prober: Prober,
    ) -> None:
        self._scheduler, self._cache, self._budget = scheduler, scheduler.cache, scheduler.budget
        self._interrupted, self._healer, self.prober = interrupted, healer, prober

    def makes_way(self) -> bool:
        """Whether the scheduler has the next turn. Ends a background request that never will."""
        if self._scheduler.busy or (job := self._scheduler.background_job) is None:
            return self._scheduler.busy
        if job.cancelled or not self._can_afford(job):
            self._scheduler.drop(job)
            return False
        if job.lease or job.need == "certain":
            return True
        is_probe_first = self.prober.is_urgent and self.prober.is_due
        return not (is_probe_first or (job.need == "late" and self._next_to_heal()))

    def _can_afford(self, job: Job) -> bool:
        if job.lease is None:
            has_room = self._budget.has_time and self._cache.has_room_to_spare
            return (has_room or job.need == "certain") and not self._budget.spares_battery
        # A prompt that is cached only has to be brought into the pool, and is let off its token.
        needed = job.lease.tokens_to_evaluate - (not job.is_writing)
        for_healing = self._healer.unhealed if self._healer else 0
        return job.need == "certain" or needed <= max(0, self._budget.tokens - for_healing)

    def work(self, idle_seconds: float) -> float | None:
        """Returns the seconds until there is more to do, or None if there never will be."""
        if not self.prober.is_running and (
            self._cache.read_latest() or self._cache.save_next_block()
        ):
            return 0
        if idle_seconds < HEAL_AFTER_SECONDS:
            return HEAL_AFTER_SECONDS - idle_seconds
        if self._evaluate(idle_seconds):
            return 0
        self.prober.give_way()
        expires = self._drop_expired()
        if idle_seconds < WRITE_AFTER_SECONDS:
            return WRITE_AFTER_SECONDS - idle_seconds
        if self._cache.store.is_writing:
            return _DISK_POLL_SECONDS
        return 0 if self._cache.write_next_entry() else expires

    def _evaluate(self, idle_seconds: float) -> bool:
        """False if there was nothing to do. The self-check runs once, and costs only time."""
        if self.prober.is_urgent and self.prober.work():
            return True
        started = time.perf_counter()
        entry, healed = None if self.prober.is_running else self._next_to_heal(), 0
        # The self-check would take the pool from a prompt that is about to be sent.
        is_left_alone = self._scheduler.expected is None or idle_seconds >= WRITE_AFTER_SECONDS
        if self._healer and entry:
            most = min(idle_slice(self._cache.pool), self._budget.tokens)
            healed = self._healer.heal(entry, most, self._interrupted)
        elif not (self._budget.has_time and is_left_alone and self.prober.work()):
            return False
        self._budget.spend(healed, time.perf_counter() - started)
        return True

    def _next_to_heal(self) -> Entry | None:
        if not (self._healer and self._budget.tokens):
            return None
        expected, chat = self._scheduler.expected, self._healer.next_chat()
        if expected is None:
            return chat
        if self._healer.is_due(expected):
            return expected
        # The next request starts from that one, and it may yet change and have to heal again.
        return chat if self._budget.tokens >= self._healer.unhealed + len(expected.tokens) else None

    def _drop_expired(self) -> float | None:
        """Returns the seconds until the next one expires."""
        entries, now = self._cache.store.entries, time.time()
        left = {
            e: e.last_used / 1e9 + PROVISIONAL_SECONDS - now for e in entries if e.is_provisional
        }
        for entry in (entry for entry, seconds in left.items() if seconds <= 0):
            self._cache.drop(entry)
            forget_texts()
        return min((seconds for seconds in left.values() if seconds > 0), default=None)
