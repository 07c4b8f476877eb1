"""What it costs to evaluate tokens, and to copy their cells instead. Times are in seconds."""

import math
from dataclasses import dataclass

from tapster.native.meters import LONG_STEP, Price

# Saving for a later turn may add this share to a wait.
_SAVING_SHARE = 0.03
# A step is long enough if its own price is no more than a quarter of it.
_LEAST_WORK = 3


@dataclass(frozen=True)
class CellSizes:
    """In bytes."""

    # For each token: what stays, and what is needed only within a sliding window.
    full: int = 1
    windowed: int = 0
    window: int = 0
    recurrent: int = 0

    def of_run(self, tokens: int) -> int:
        if not tokens:
            return 0
        return tokens * self.full + min(tokens, self.window) * self.windowed + self.recurrent


@dataclass(frozen=True)
class Costs:
    step: Price
    short_step: Price | None
    batch: int
    save: Price
    restore: Price
    turn: Price
    read: Price
    sizes: CellSizes
    # Whether llama.cpp moves the pool's cells itself, with no copy.
    moves_in_pool: bool

    def evaluating(self, tokens: int) -> float:
        seconds = self.step.of(tokens, math.ceil(tokens / self.batch))
        if self.short_step and tokens < LONG_STEP:
            return min(seconds, self.short_step.of(tokens))
        return seconds

    def tokens_in(self, seconds: float) -> int:
        """How many more a step could take in that time."""
        return max(0, int(seconds / self.step.unit))

    def step_for(self, seconds: float) -> int:
        """The tokens of a step that takes this long, unless most of it would then be wasted."""
        return self.tokens_in(max(seconds - self.step.call, _LEAST_WORK * self.step.call))

    def saving(self, tokens: int) -> float:
        return self.save.of(self.sizes.of_run(tokens))

    def fetching(self, tokens: int, *, is_moved: bool, is_on_disk: bool) -> float:
        size, is_turned = self.sizes.of_run(tokens), is_moved and not self.moves_in_pool
        return (
            self.restore.of(size) + is_turned * self.turn.of(size) + is_on_disk * self.read.of(size)
        )

    @property
    def saving_share(self) -> float:
        """What it adds to evaluating if all cells are saved on the way."""
        return self.save.unit * (self.sizes.full + self.sizes.windowed) / self.step.unit

    @property
    def saves_on_the_way(self) -> bool:
        return self.saving_share <= _SAVING_SHARE

    @property
    def checkpoint_distance(self) -> int:
        """Each takes a copy of the state, and ends a step."""
        state = self.sizes.recurrent + self.sizes.window * self.sizes.windowed
        return self.tokens_in((self.save.of(state) + self.step.call) / _SAVING_SHARE)


_FREE = Price()
# For a machine that has not been timed. A token costs 1, and of all copies only the disk's count.
UNTIMED = Costs(Price(unit=1), None, 1, _FREE, _FREE, _FREE, Price(32, 0.025), CellSizes(), True)


def describe(costs: Costs | None) -> str:
    if costs is None:
        return "none yet"
    size = costs.sizes.full + costs.sizes.windowed
    text = f"reads {1 / costs.step.unit:,.0f} tokens/s, and {costs.step.call:.2f} s more a step"
    if size:
        saving, restoring = (1 / (price.unit * size) for price in (costs.save, costs.restore))
        text += f"; saves {saving:,.0f} and restores {restoring:,.0f} tokens/s"
    return text
