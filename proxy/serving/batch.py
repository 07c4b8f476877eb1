"""The requests of one call."""

from collections.abc import Sequence
from dataclasses import dataclass

from tapster.presets.request import Request


@dataclass(frozen=True)
class Batch:
    requests: Sequence[Request]
    # Replies to each.
    n: int = 1

    @property
    def size(self) -> int:
        return len(self.requests) * self.n
