"""What the planner reads and what it decides. Plain data, with no model behind it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens
from tapster.native.cache.planning.costs import UNTIMED, Costs
from tapster.native.cache.planning.matching import Hashes
from tapster.native.events import ChangeKind

# In rising order.
Ends = Sequence[int] | NDArray[np.intp]


class Tier(IntEnum):
    POOL = 0
    RAM = 1
    DISK = 2


@dataclass(frozen=True)
class Source:
    tokens: Tokens
    anchors: Hashes
    # This many leading tokens hold what a cold evaluation would give.
    exact: int
    tier: Tier
    # The only lengths at which a run of it can end; None if any will do.
    ends: Ends | None = None
    # The cells that are only in the pool.
    unsaved: int = 0


def last_end(ends: Ends | None, most: int) -> int:
    """The greatest that is no more than `most`, or 0."""
    if ends is None:
        return most
    count = bisect_right(ends, most)
    return int(ends[count - 1]) if count else 0


@dataclass(frozen=True)
class SpliceRules:
    # The reason, if any, why only exact cells may be used.
    ban: str | None = None
    costs: Costs = UNTIMED
    # A splice must save this much of a wait. A shorter wait is none, so seams may use it up.
    noticed_seconds: float = 0
    least_seam: int = 0
    # Nobody is waiting, so all the text after a late change is evaluated, and not just a seam.
    is_thorough: bool = False
    # After these changes, only exact cells may be used.
    barred: frozenset[ChangeKind] = frozenset()


@dataclass(frozen=True)
class Run:
    """Cells of `sources[source]` from `origin` on, to stand at `target` in the prompt."""

    source: int
    origin: int
    target: int
    length: int

    @property
    def end(self) -> int:
        return self.target + self.length


@dataclass(frozen=True)
class Plan:
    """Runs in the prompt's order; whatever lies between them is evaluated."""

    runs: tuple[Run, ...] = ()
    exact: int = 0
    no_splice_reason: str | None = None
    # Where the prompt stops agreeing with a source.
    edges: tuple[int, ...] = ()

    @property
    def reused(self) -> int:
        return sum(run.length for run in self.runs)
