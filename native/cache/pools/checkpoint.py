"""The pool of a model with a sliding window or a recurrent state, whose saved state we can edit.

Cells for full attention are kept in blocks, as in any model. What else the model needs to go on
from a position is kept beside them: the window's cells in blocks of their own, and the recurrent
state as checkpoints. A run can end only where that is at hand.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tapster.native.arrays import Bytes, Logits
from tapster.native.cache.blocks import Extent, RamBlock, clip, gaps, without
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease, StagedRun
from tapster.native.cache.planning.plan import Ends, Run, last_end
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.cache.pools.editing import StateEditor
from tapster.native.cache.pools.pool import BLOCK_CELLS, Pool
from tapster.native.cache.pools.spacing import (
    keep_checkpoint,
    thin_out_checkpoints,
)
from tapster.native.errors import EngineError
from tapster.native.libllama.context import Context
from tapster.native.libllama.vocabulary import Vocabulary

# Of the RAM, for one chat with its windows. Without them it may have to be evaluated again.
_CHAT_SHARE = 0.85


class CheckpointPool(Pool):
    sequences_per_lease = 1

    def __init__(
        self,
        context: Context,
        vocabulary: Vocabulary,
        editor: StateEditor,
        window: int,
        ram: int,
    ) -> None:
        super().__init__(context, context.sequences - 1)
        self._scratch = context.sequences - 1
        self._editor = editor
        # A token is one of its own window, and needs only the others.
        self._window = max(0, window - 1)
        self._ram, self._state_bytes = ram, ram // 2
        self.turn_ends = vocabulary if len(editor.empty.recurrent) else None
        # A saved sequence holds no cell that lies behind its window.
        self.block_cells = min(BLOCK_CELLS, self._window or BLOCK_CELLS)

    def _window_in_pool(self, entry: Entry) -> tuple[int, int]:
        """Cells that have left the window stay until a step needs their room."""
        if entry.sequence is None:
            return 0, 0
        stop = len(entry.tokens) if entry.healed_cells is None else entry.healed_cells
        return max(0, min(self.context.first_position(entry.sequence), stop - self._window)), stop

    def ends(self, entry: Entry) -> Ends | None:
        length, (first, pooled) = len(entry.tokens), self._window_in_pool(entry)
        # The pool itself has the state at the end.
        is_whole = entry.sequence is not None and entry.healed_cells is None
        holes = [*gaps(entry.window, 0, first), *gaps(entry.window, pooled, length)]
        holes = holes if self._window else []
        if self.has_checkpoints:
            ends = np.unique([*entry.checkpoints, *([length] if is_whole else [])]).astype(np.intp)
        elif holes:
            ends = np.arange(1, length + 1)
        else:
            return self._outside_pictures(entry, None)
        for start, stop in holes:
            ends = ends[(ends <= start) | (ends >= stop + self._window)]
        return self._outside_pictures(entry, ends)

    def _blocks(self, ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        for start, stop in list(ranges):
            for low in range(start, stop, self.block_cells):
                yield low, min(low + self.block_cells, stop)

    def save(self, entry: Entry, start: int, stop: int) -> None:
        assert entry.sequence is not None
        first, pooled = self._window_in_pool(entry)
        wanted = min(stop, max(start, first, stop - self._window))
        for low, high in self._blocks(gaps(entry.extents, start, wanted)):
            # With the run's last cell beside them, libllama leaves out their part of the window.
            last = stop - 1 if self._window and first < high < stop else None
            data = self._copy_out(entry.sequence, low, high, last)
            entry.extents.append(
                Extent(low, high, low, RamBlock(self._editor.full(data, low, high)))
            )
        for low, high in self._blocks(gaps(entry.extents, wanted, stop)):
            full, window = self._editor.split(self._copy_out(entry.sequence, low, high))
            entry.extents.append(Extent(low, high, low, RamBlock(full)))
            entry.window = [
                *without(entry.window, low, high),
                Extent(low, high, low, RamBlock(window)),
            ]
        for low, high in self._blocks(gaps(entry.window, wanted, min(stop, pooled))):
            window = self._copy_out(entry.sequence, low, high, partial=True)
            entry.window.append(Extent(low, high, low, RamBlock(window)))
        is_at_end = stop == len(entry.tokens) and entry.healed_cells is None
        if self.has_checkpoints and is_at_end and stop not in entry.checkpoints:
            entry.checkpoints[stop] = self._recurrent_state(entry.sequence)

    def _copy_out(
        self,
        sequence: int,
        start: int,
        stop: int,
        last: int | None = None,
        *,
        partial: bool = False,
    ) -> Bytes:
        self.context.share(sequence, self._scratch, start, stop)
        if last is not None:
            self.context.share(sequence, self._scratch, last, last + 1)
        if self.has_checkpoints:
            # The recurrent state comes along whatever the range, and this takes it off again.
            self.context.restore(self._scratch, self._editor.no_window, partial=True)
        data = self.context.save(self._scratch, partial=partial)
        self.context.remove(self._scratch)
        return data

    def _save_with_windows(self, entry: Entry, start: int) -> None:
        """All of the window that the pool still has from there on."""
        first, pooled = self._window_in_pool(entry)
        missing = [*gaps(entry.window, max(start, first), pooled)] if self._window else []
        for low, high in self._blocks(missing):
            self.save(entry, low, high)

    def save_chat(self, entry: Entry) -> None:
        # A swipe, or a note that moves, goes back among the last messages.
        late = (entry.prompt_length or len(entry.tokens)) - TUNING.late - self._window
        self._save_with_windows(entry, 0 if self.costs.saves_on_the_way else late)
        super().save_chat(entry)

    def _own_cells(self, extent: Extent, is_window: bool) -> Bytes:
        return next(self._editor.moved([extent.unmoved], is_window=is_window)).copy()

    def _recurrent_state(self, sequence: int) -> RamBlock:
        return RamBlock(self._editor.recurrent_of(self.context.save(sequence, partial=True)))

    def thin_out(self, entry: Entry) -> None:
        """Chats change near their start and near their end, so the middle goes first."""
        extents = sorted(entry.window, key=lambda extent: extent.start)
        left = _CHAT_SHARE * self._ram - len(entry.tokens) * self.sizes.full
        budget = self._state_bytes if self.has_checkpoints else max(self._state_bytes, left)
        if sum(block.size for block in {e.block for e in extents}) > budget:
            sizes = np.cumsum([extent.block.size for extent in extents])
            first = int(sizes.searchsorted(budget / 4, "right"))
            stop = int(sizes.searchsorted(sizes[-1] - 3 * budget / 4)) + 1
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
        if donor is None or donor.sequence is None:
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
            if 0 < kept < pooled and not self._can_cut_in_place(donor.sequence, kept):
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
        windows = self._editor.moved(extents, is_window=True)
        if first > start or not start:
            # This replaces the whole window, so that no older cell lingers ahead of a gap.
            self.context.restore(sequence, next(windows, self._editor.no_window), partial=True)
            self.context.remove(sequence, length)
        for window in windows:
            self._add(window, sequence, partial=True)
        if self.has_checkpoints:
            self._add(
                self._editor.with_recurrent(entry.checkpoints[length].load().data, length), sequence
            )

    def _add(self, data: Bytes, sequence: int, *, partial: bool = False) -> None:
        """Cells add up. The recurrent state is replaced, even by none."""
        self.context.restore(self._scratch, data, partial=partial)
        self.context.hand_over(self._scratch, sequence)

    def advance(self, lease: Lease) -> None:
        entry = lease.entry
        while True:
            if lease.length in lease.checkpoints_due and lease.length not in entry.checkpoints:
                keep_checkpoint(lease, self._recurrent_state(lease.sequence), self._state_bytes)
            has_run_next = bool(lease.staged) and lease.staged[0].start == lease.length
            if self._window:
                self._keep_window(entry, lease.staged[0] if has_run_next else None)
            if not has_run_next:
                return
            run = lease.staged.popleft()
            for cells in self._editor.moved(sorted(run.extents, key=lambda extent: extent.start)):
                self._add(cells, lease.sequence)
            _take_over(entry, run)
            self._set_state(entry, lease.sequence, run.start, run.stop)
            lease.grow_to(run.stop)
            self.thin_out(entry)
            thin_out_checkpoints(entry, self._state_bytes)

    def _keep_window(self, entry: Entry, run: StagedRun | None) -> None:
        """Saves what the next step or run may overwrite, if that is worth the wait."""
        saved = max((extent.stop for extent in entry.window), default=0)
        if run is None and len(entry.tokens) - saved < self._window:
            return
        costs = self.costs
        # A chat that is being spliced will be so again, and then needs the text ahead of the run.
        is_replaced = run is not None and run.stop - run.start > self._window
        if costs.saves_on_the_way or (is_replaced and costs.saving_share < 1):
            self._save_with_windows(entry, saved)
            self.thin_out(entry)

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
        self._save_with_windows(entry, start)
        self.save(entry, start, end)
        self.thin_out(entry)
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
