"""Cells copied out of the pool. Versions of a chat share the blocks that they have in common."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from tapster.native.arrays import Bytes


class Block(Protocol):
    @property
    def size(self) -> int: ...

    def load(self) -> "RamBlock": ...


@dataclass(frozen=True, eq=False)
class RamBlock:
    data: Bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def load(self) -> "RamBlock":
        return self


@dataclass(frozen=True)
class Extent:
    """Positions `start` to `stop` of a sequence are in `block`, numbered from `origin`."""

    start: int
    stop: int
    origin: int
    block: Block
    # Whether the block has other cells too.
    is_partial: bool = False

    @property
    def unmoved(self) -> "Extent":
        return replace(self, start=self.origin, stop=self.origin + self.stop - self.start)


def clip(extents: Iterable[Extent], start: int, stop: int, shift: int = 0) -> list[Extent]:
    """The parts that lie between `start` and `stop`, moved by `shift`."""
    clipped = []
    for extent in extents:
        low, high = max(start, extent.start), min(stop, extent.stop)
        if low < high:
            origin = extent.origin + low - extent.start
            is_partial = extent.is_partial or high - low < extent.stop - extent.start
            clipped.append(Extent(low + shift, high + shift, origin, extent.block, is_partial))
    return clipped


def without(extents: Iterable[Extent], start: int, stop: int) -> list[Extent]:
    listed = list(extents)
    return clip(listed, 0, start) + clip(listed, stop, sys.maxsize)


def gaps(extents: Iterable[Extent], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The ranges between `start` and `stop` that no extent holds."""
    for extent in sorted(clip(extents, start, stop), key=lambda extent: extent.start):
        if start < extent.start:
            yield start, extent.start
        start = extent.stop
    if start < stop:
        yield start, stop
