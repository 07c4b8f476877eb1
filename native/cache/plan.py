"""What the planner reads and what it decides. Plain data, with no model behind it."""

from dataclasses import dataclass
from enum import IntEnum

from tapster.native.arrays import Tokens
from tapster.native.cache.matching import Hashes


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
    # The only lengths that it can be cut back to; None if any will do.
    checkpoints: tuple[int, ...] | None = None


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

    @property
    def reused(self) -> int:
        return sum(run.length for run in self.runs)
