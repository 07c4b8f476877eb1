"""The pool of a model with a sliding window or a recurrent state, whose saved state we can edit.

Cells for full attention are kept in blocks, as in any model. What else the model needs to go on
from a position is kept beside them: the window's cells in blocks of their own, and the recurrent
state as checkpoints. A run can end only where that is at hand.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tapster.native.arrays import Bytes, Logits
from tapster.native.cache.blocks import Extent, RamBlock, clip, gaps, without
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease, StagedRun
from tapster.native.cache.planning.plan import Ends, Run, last_end
from tapster.native.cache.pools.editing import FULL, WINDOW, StateEditor
from tapster.native.cache.pools.pool import BLOCK_CELLS, Pool
from tapster.native.cache.pools.spacing import (
    keep_checkpoint,
    thin_out_checkpoints,
)
from tapster.native.errors import EngineError
from tapster.native.libllama.context import Context
from tapster.native.libllama.vocabulary import Vocabulary


class CheckpointPool(Pool):
    sequences_per_lease = 1

    def __init__(
        self,
        context: Context,
        vocabulary: Vocabulary,
        editor: StateEditor,
        window: int,
        state_bytes: int,
    ) -> None:
        """One chat's windows, and its checkpoints, may each take `state_bytes`."""
        super().__init__(context, context.sequences - 1)
        self._scratch = context.sequences - 1
        self._editor = editor
        self._window, self._state_bytes = window, state_bytes
        self.turn_ends = vocabulary if len(editor.empty.recurrent) else None
        # A saved sequence holds no cell that lies behind its window.
        self.block_cells = min(BLOCK_CELLS, window or BLOCK_CELLS)

    def ends(self, entry: Entry) -> Ends | None:
        length = len(entry.tokens)
        is_whole = entry.sequence is not None and entry.healed_cells is None
        # The pool itself has the state at the end.
        kept_until = max(0, length - self._window) if is_whole else length
        holes = list(gaps(entry.window, 0, kept_until)) if self._window else []
        if self.has_checkpoints:
            ends = np.unique([*entry.checkpoints, *([length] if is_whole else [])]).astype(np.intp)
        elif holes:
            ends = np.arange(1, length + 1)
        else:
            return self._outside_pictures(entry, None)
        for start, stop in holes:
            ends = ends[(ends <= start) | (ends >= stop + self._window)]
        return self._outside_pictures(entry, ends)

    def save(self, entry: Entry, start: int, stop: int) -> None:
        assert entry.sequence is not None
        for gap_start, gap_stop in list(gaps(entry.extents, start, stop)):
            for low in range(gap_start, gap_stop, self.block_cells):
                self._save_block(entry, entry.sequence, low, min(low + self.block_cells, gap_stop))
        is_at_end = stop == len(entry.tokens) and entry.healed_cells is None
        if self.has_checkpoints and is_at_end and stop not in entry.checkpoints:
            entry.checkpoints[stop] = self._recurrent_state(entry.sequence)

    def _save_block(self, entry: Entry, sequence: int, start: int, stop: int) -> None:
        self.context.share(sequence, self._scratch, start, stop)
        if self.has_checkpoints:
            # The recurrent state comes along whatever the range, and this takes it off again.
            self.context.restore(self._scratch, self._editor.as_partial(), partial=True)
        data = self.context.save(self._scratch)
        self.context.remove(self._scratch)
        if self._window:
            # Those that have left the window may have been overwritten.
            cells, count = self._editor.cells_of(data, WINDOW)
            entry.window = without(entry.window, stop - count, stop)
            entry.window += (
                [Extent(stop - count, stop, stop - count, RamBlock(cells))] if count else []
            )
            data, _ = self._editor.cells_of(data, FULL)
        entry.extents.append(Extent(start, stop, start, RamBlock(data)))

    def _own_cells(self, extent: Extent) -> Bytes:
        return self._editor.moved(extent.unmoved)

    def _recurrent_state(self, sequence: int) -> RamBlock:
        return RamBlock(self._editor.recurrent_of(self.context.save(sequence, partial=True)))

    def _thin_out_windows(self, entry: Entry) -> None:
        """Chats change near their start and near their end, so the middle goes first.

        It is done as an entry grows, and never on saving: a plan may be counting on what is there.
        """
        extents = sorted(entry.window, key=lambda extent: extent.start)
        excess = sum(block.size for block in {e.block for e in extents}) - self._state_bytes
        if excess > 0:
            sizes = np.cumsum([extent.block.size for extent in extents])
            first = int(sizes.searchsorted(self._state_bytes // 3, "right"))
            stop = int(sizes.searchsorted(sizes[-1] - 2 * self._state_bytes // 3)) + 1
            last_window = len(entry.tokens) - self._window
            entry.window = [
                e for n, e in enumerate(extents) if not first <= n < stop or e.stop > last_window
            ]

    def copy_of(self, entry: Entry, length: int) -> Entry:
        self.save(entry, 0, length)
        copy = Entry(
            entry.owner, entry.tokens[:length].copy(), min(entry.exact, length), entry.adapters
        )
        _take_over(copy, _staged(Run(0, 0, 0, length), entry))
        return copy

    def load(self, lease: Lease, runs: Sequence[tuple[Run, Entry]], donor: Entry | None) -> None:
        waiting, kept = list(runs), 0
        if donor is None:
            lease.entry.sequence = self.take_sequence()
        else:
            pooled = len(donor.tokens) if donor.healed_cells is None else donor.healed_cells
            first, source = runs[0]
            if source is donor and first.origin == first.target == 0:
                kept = min(first.length, pooled)
                waiting[0] = Run(first.source, kept, kept, first.length - kept), donor
            for run, source in waiting:
                if source is donor and run.length:
                    self.save(donor, run.origin, run.origin + run.length)
            if 0 < kept < pooled and self._window:
                self.save(donor, max(0, kept - self._window), kept)
            lease.entry.sequence, donor.sequence, donor.healed_cells = donor.sequence, None, None
            _take_over(lease.entry, _staged(Run(0, 0, 0, kept), donor))
            if kept < pooled:
                self._go_back(lease.entry, lease.sequence, kept)
            lease.grow_to(kept)
        lease.staged.extend(_staged(run, source) for run, source in waiting if run.length)

    def cut(self, lease: Lease, length: int) -> int:
        entry = lease.entry
        if not self._can_cut_in_place(lease.sequence, length):
            if self._window:
                self.save(entry, max(0, length - self._window), length)
            length = last_end(self.ends(replace(entry, sequence=None)), length)
        entry.extents, entry.window = clip(entry.extents, 0, length), clip(entry.window, 0, length)
        entry.checkpoints = {at: state for at, state in entry.checkpoints.items() if at <= length}
        self._go_back(entry, lease.sequence, length)
        return length

    def _can_cut_in_place(self, sequence: int, length: int) -> bool:
        first = self.context.first_position(sequence)
        return not self.has_checkpoints and 0 <= first <= max(0, length - self._window)

    def _go_back(self, entry: Entry, sequence: int, length: int) -> None:
        if not length or self._can_cut_in_place(sequence, length):
            self.context.remove(sequence, length)
        else:
            self._set_state(entry, sequence, 0, length)

    def _set_state(self, entry: Entry, sequence: int, start: int, length: int) -> None:
        """Brings the window and the recurrent state to `length`. Cells before `start` are right."""
        first = max(start, length - self._window)
        extents = sorted(clip(entry.window, first, length), key=lambda extent: extent.start)
        if any(gaps(extents, first, length)) or (
            self.has_checkpoints and length not in entry.checkpoints
        ):
            raise EngineError(f"The cache has no state to go on from at token {length}.")
        if first > start or not start:
            # This replaces the whole window, so that no older cell lingers ahead of a gap.
            oldest = self._editor.moved(extents.pop(0)) if extents else None
            self.context.restore(sequence, self._editor.as_partial(oldest), partial=True)
            self.context.remove(sequence, length)
        for extent in extents:
            self._add(self._editor.moved(extent), sequence)
        if self.has_checkpoints:
            self._add(
                self._editor.with_recurrent(entry.checkpoints[length].load().data, length), sequence
            )

    def _add(self, data: Bytes, sequence: int) -> None:
        """Cells add up. The recurrent state is replaced, even by none."""
        self.context.restore(self._scratch, data)
        self.context.hand_over(self._scratch, sequence)

    def advance(self, lease: Lease) -> None:
        entry = lease.entry
        while True:
            if lease.length in lease.checkpoints_due and lease.length not in entry.checkpoints:
                keep_checkpoint(lease, self._recurrent_state(lease.sequence), self._state_bytes)
            has_run_next = bool(lease.staged) and lease.staged[0].start == lease.length
            saved = max((extent.stop for extent in entry.extents), default=0)
            # The next step may overwrite whatever has left the window.
            if self._window and (has_run_next or lease.length - saved >= self._window):
                self.save(entry, saved, lease.length)
                self._thin_out_windows(entry)
            if not has_run_next:
                return
            run = lease.staged.popleft()
            for extent in sorted(run.extents, key=lambda extent: extent.start):
                self._add(self._editor.moved(extent), lease.sequence)
            _take_over(entry, run)
            self._set_state(entry, lease.sequence, run.start, run.stop)
            lease.grow_to(run.stop)
            thin_out_checkpoints(entry, self._state_bytes)

    def begin_trial(self, lease: Lease) -> None:
        if self.has_checkpoints:
            # Shares the recurrent state and no cell. The next step then writes to a copy.
            self.context.share(lease.sequence, self._scratch, 0, 0)

    def end_trial(self, lease: Lease, tried: int, right: int) -> int:
        if self.has_checkpoints and right < tried:
            self.context.share(self._scratch, lease.sequence, 0, 0)
            right = 0
        self.context.remove(self._scratch)
        return super().end_trial(lease, tried, right)

    def is_ready_to_heal(self, entry: Entry) -> bool:
        return entry.healed_cells is not None

    def begin_healing(self, entry: Entry, cells: int) -> None:
        """A chat goes back to its exact part to heal, and the rest waits in RAM."""
        entry.exact = entry.healed_cells = cells

    def cells_to_heal_from(self, entry: Entry) -> int:
        return last_end(self.ends(replace(entry, sequence=None)), entry.exact)

    def heal(
        self, entry: Entry, stop: int, interrupted: Callable[[], bool], *, wants_logits: bool
    ) -> Logits | None:
        assert entry.sequence is not None and entry.healed_cells == entry.exact
        start = entry.exact
        end = min([stop, *(at for at in entry.checkpoints if at > start)])
        part = entry.slice(start, end, wants_logits=wants_logits and end == stop)
        part = self.narrowed(part, entry.tokens)
        end = start + len(part.tokens)
        is_done, logits = self.context.decode_unless(part, interrupted)
        if not is_done:
            # Half a step cannot be taken out of the state, and all else has been saved.
            self.evict(entry)
            return None
        entry.extents, entry.window = (
            without(entry.extents, start, end),
            without(entry.window, start, end),
        )
        entry.exact = entry.healed_cells = end
        self.save(entry, start, end)
        self._thin_out_windows(entry)
        if end in entry.checkpoints:
            entry.checkpoints[end] = self._recurrent_state(entry.sequence)
        if end == len(entry.tokens):
            entry.healed_cells = None
        return logits


def _staged(run: Run, source: Entry) -> StagedRun:
    start, stop, shift = run.origin, run.origin + run.length, run.target - run.origin
    return StagedRun(
        run.target,
        run.end,
        clip(source.extents, start, stop, shift),
        clip(source.window, start, stop, shift),
        {at + shift: state for at, state in source.checkpoints.items() if start < at <= stop},
        {at + shift for at in source.edges if start < at <= stop},
    )


def _take_over(entry: Entry, run: StagedRun) -> None:
    entry.extents += run.extents
    entry.window += run.window
    entry.checkpoints |= run.checkpoints
    entry.edges |= run.edges
