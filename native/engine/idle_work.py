"""What the engine does while no request is waiting: save, check, heal, then write to disk."""

import time
from collections.abc import Callable

from tapster.native.cache.cache import Cache
from tapster.native.cache.healing import Healer
from tapster.native.engine.pace import Pace
from tapster.native.engine.self_check import SelfCheck
from tapster.native.libllama.padding import FAST_BATCH

# On a GPU a request waits for the slice to end. A CPU breaks the slice off, so there it may
# take longer, and is never too short for the fast kernel.
_HEAL_SLICE_SECONDS = 0.1
# Group chats and scripts send their next request at once; healing would only get in the way.
HEAL_AFTER_SECONDS = 0.2
WRITE_AFTER_SECONDS = 300.0


class IdleWork:
    def __init__(
        self,
        cache: Cache,
        interrupted: Callable[[], bool],
        healer: Healer | None,
        check: SelfCheck | None,
    ) -> None:
        self._cache = cache
        self._interrupted = interrupted
        self._healer, self._check = healer, check
        self._pace = Pace(_HEAL_SLICE_SECONDS, FAST_BATCH, cache.pool.context.batch_size)

    def step(self, idle_seconds: float) -> float | None:
        """Returns the seconds until there is more to do, or None if there never will be."""
        if self._cache.save_next_block():
            return 0
        if idle_seconds < HEAL_AFTER_SECONDS:
            return HEAL_AFTER_SECONDS - idle_seconds
        if self._check and not self._check.is_over:
            self._check.step(self._interrupted)
            return 0
        if self._healer and self._healer.unhealed:
            started = time.perf_counter()
            healed = self._healer.heal(self._pace.tokens, self._interrupted)
            # The audit's steps of one token say nothing of the pace.
            if healed >= FAST_BATCH:
                self._pace.record(healed, time.perf_counter() - started)
            return 0
        if idle_seconds < WRITE_AFTER_SECONDS:
            return WRITE_AFTER_SECONDS - idle_seconds
        return 0 if self._cache.write_next_entry() else None

    def give_way(self) -> None:
        """Call it before anything else uses the cache."""
        if self._check:
            self._check.give_way()
