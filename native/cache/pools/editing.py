"""Moves cells by editing saved state, for the models whose cells libllama cannot move itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tapster.native.arrays import Bytes
from tapster.native.cache.blocks import Extent
from tapster.native.libllama.keys import KeyTurner, Rotation
from tapster.native.libllama.saved_state import NO_CELLS, SavedState, StateLayout, recurrent_at

FULL, WINDOW = 0, 1


@dataclass(frozen=True)
class StateEditor:
    layout: StateLayout
    # For each cache, and each of its layers.
    rotations: Sequence[Sequence[Rotation]]
    turner: KeyTurner
    # What a sequence with no tokens is saved as.
    empty: SavedState

    def cells_of(self, data: Bytes, cache: int) -> tuple[Bytes, int]:
        """A state that holds only one cache's cells, and how many they are."""
        cells = self.layout.parse(data).caches[cache]
        caches = [cells if number == cache else NO_CELLS for number in range(self.layout.caches)]
        return replace(self.empty, caches=caches).pack(), len(cells.numbers)

    def moved(self, extent: Extent) -> Bytes:
        """A state that holds just the extent's cells, at its positions."""
        data, distance = extent.block.load().data, extent.start - extent.origin
        stop = extent.unmoved.stop
        saved = self.layout.parse(data)
        kept = [cells.between(extent.origin, stop) for cells in saved.caches]
        if not distance and sum(len(c.numbers) for c in kept) == sum(
            len(c.numbers) for c in saved.caches
        ):
            return data
        data = replace(saved, caches=kept).pack()
        if distance:
            for cells, rotations in zip(
                self.layout.parse(data).caches, self.rotations, strict=True
            ):
                cells.renumber(distance)
                self.turner.turn(cells, rotations, distance)
        return data

    def as_partial(self, data: Bytes | None = None) -> Bytes:
        """Without the full attention's part, as libllama takes a state to go back to."""
        saved = self.empty if data is None else self.layout.parse(data)
        return replace(saved, caches=saved.caches[WINDOW:]).pack()

    def recurrent_of(self, partial: Bytes) -> Bytes:
        recurrent = replace(self.layout, caches=self.layout.caches - 1).parse(partial).recurrent
        # A view would keep the window's cells alive too.
        return recurrent.copy() if self.layout.caches > 1 else recurrent

    def with_recurrent(self, recurrent: Bytes, length: int) -> Bytes:
        return replace(self.empty, recurrent=recurrent_at(recurrent, length)).pack()
