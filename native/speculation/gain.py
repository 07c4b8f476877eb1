"""Works out how long a draft should be, and whether a drafter earns its keep.

Costs are counted in plain steps: the time that the model takes for one token.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# Steps of one to four tokens on a CPU, as measured on a 1.7B model. Its kernels work on four tokens
# at a time, so a fifth costs nearly as much as four more.
_CPU_TILE = (1, 1.3, 1.45, 1.6)
_GPU_SLOPE = 0.08
_LEAST_GAIN = 1.08
_NEWEST_WEIGHT = 0.2
_FIRST_CHANCE = 0.7
_NEWEST_TOKEN_WEIGHT = 0.05
# In steps. A drafter that does not pay is tried again after a rest that doubles up to this.
_LONGEST_REST = 128


class Choice(NamedTuple):
    length: int
    # Tokens for each plain step's worth of time.
    gain: float


def best_length(
    chances: Sequence[float], cost: Callable[[int], float], *, replays: bool, each: float = 0
) -> Choice:
    """`cost` is that of a step of so many tokens, and `each` that of drafting one.

    With `replays`, a wrong token makes the model evaluate the right ones before it again.
    """
    best, expected, all_right = Choice(0, _LEAST_GAIN), 1.0, 1.0
    for length, chance in enumerate(chances, 1):
        all_right *= chance
        expected += all_right
        tokens, steps = expected, cost(length + 1) + each * length
        if replays:
            tokens += 1 - all_right
            steps += (1 - all_right) * cost(min(length + 1, round(expected) + 1))
        if tokens / steps > best.gain:
            best = Choice(length, tokens / steps)
    return best if best.length else Choice(0, 1)


class StepCosts:
    def __init__(self, *, is_on_gpu: bool) -> None:
        self._is_on_gpu = is_on_gpu
        self._measured: dict[int, float] = {}
        self.plain_seconds = 0.0

    def assumed(self, tokens: int) -> float:
        if self._is_on_gpu:
            return 1 + _GPU_SLOPE * (tokens - 1)
        return _CPU_TILE[min(tokens, len(_CPU_TILE)) - 1] + (tokens - 1) // len(_CPU_TILE)

    def measured(self, tokens: int) -> float:
        """A size that has not been timed goes by the nearest one that has."""
        near = min(self._measured, key=lambda size: abs(size - tokens), default=None)
        if near is None:
            return self.assumed(tokens)
        share = (self.assumed(tokens) - 1) / (self.assumed(near) - 1)
        return 1 + (self._measured[near] - 1) * share

    def record(self, tokens: int, seconds: float) -> None:
        if tokens == 1:
            weight = _NEWEST_WEIGHT if self.plain_seconds else 1
            self.plain_seconds += weight * (seconds - self.plain_seconds)
        elif self.plain_seconds:
            # A step that was held up by another program says nothing of its size.
            cost, known = min(max(1, seconds / self.plain_seconds), tokens), self.measured(tokens)
            self._measured[tokens] = known + _NEWEST_WEIGHT * (cost - known)

    def doubt(self) -> None:
        """Or a size that once looked too slow would never be timed again."""
        for tokens, cost in self._measured.items():
            self._measured[tokens] = min(cost, cost + 0.05 * (self.assumed(tokens) - cost))


class Acceptance:
    """How often a drafter is right and what a token costs, with a rest if that does not pay."""

    def __init__(self, assumed_cost: float) -> None:
        self.chance, self.cost = _FIRST_CHANCE, assumed_cost
        self.rest = self._rest_left = 0

    def is_due(self) -> bool:
        """Call it once for each step."""
        self._rest_left -= 1
        return self._rest_left < 0

    def record(self, drafted: int, right: int, cost: float, *, was_trial: bool) -> None:
        """Having nothing to say counts as a miss. A trial is a draft that did not look worth it."""
        drafted = max(1, drafted)
        for number in range(min(right + 1, drafted)):
            self.chance += _NEWEST_TOKEN_WEIGHT * ((number < right) - self.chance)
        # A draft that first had to read the prompt says little of the next.
        self.cost += _NEWEST_WEIGHT * (min(cost / drafted, 2 * self.cost) - self.cost)
        # With a token right, it would have paid if the drafter takes under half a step.
        is_wasted = was_trial and not (right and self.cost < 0.5)
        self.rest = self._rest_left = min(_LONGEST_REST, 2 * self.rest + 1) if is_wasted else 0
