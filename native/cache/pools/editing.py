"""Moves cells by editing saved state, for the models whose cells libllama cannot move itself.

A window's cells are kept as libllama's partial state, which lacks the full attention's cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tapster.native.arrays import Bytes
from tapster.native.cache.blocks import Extent
from tapster.native.cache.pools.moving import Mover, Rotations
from tapster.native.libllama.saved_state import SavedState, StateLayout, recurrent_at

# A view keeps all of its array alive, which may waste this share.
_MOST_WASTE = 0.125


@dataclass(frozen=True)
class StateEditor:
    layout: StateLayout
    rotations: Rotations
    mover: Mover
    # What a sequence with no tokens is saved as.
    empty: SavedState

    @cached_property
    def _partial_layout(self) -> StateLayout:
        return replace(self.layout, caches=self.layout.caches - 1)

    @cached_property
    def no_window(self) -> Bytes:
        return replace(self.empty, caches=self.empty.caches[1:]).pack()

    def full(self, data: Bytes, start: int, stop: int) -> Bytes:
        """A state that holds only the full attention's cells of these positions."""
        caches = self.layout.parse(data).caches
        if sum(len(cells.numbers) for cells in caches) == len(caches[0].numbers) == stop - start:
            return data
        kept = [caches[0].between(start, stop), *self.empty.caches[1:]]
        return replace(self.empty, caches=kept).pack()

    def split(self, data: Bytes) -> tuple[Bytes, Bytes]:
        """The full attention's cells and the window's. It spoils `data`."""
        saved = self.layout.parse(data)
        full = replace(self.empty, caches=[saved.caches[0], *self.empty.caches[1:]]).pack()
        window = data[sum(part.nbytes for part in saved.caches[0].parts()) :]
        window[: len(saved.header)] = saved.header
        return full, window if len(full) <= _MOST_WASTE * len(data) else window.copy()

    def moved(self, extents: Sequence[Extent], *, is_window: bool = False) -> Iterator[Bytes]:
        layout = self._partial_layout if is_window else self.layout
        return self.mover.moved(extents, layout, self.rotations[is_window:])

    def recurrent_of(self, partial: Bytes) -> Bytes:
        recurrent = self._partial_layout.parse(partial).recurrent
        # A view would keep the window's cells alive too.
        return recurrent.copy() if self.layout.caches > 1 else recurrent

    def with_recurrent(self, recurrent: Bytes, length: int) -> Bytes:
        return replace(self.empty, recurrent=recurrent_at(recurrent, length)).pack()
