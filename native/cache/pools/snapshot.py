"""The pool of a model whose saved state we cannot edit, and that goes back only to checkpoints."""

import sys
from collections.abc import Sequence

from tapster.native.arrays import Bytes
from tapster.native.cache.blocks import Extent, RamBlock
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease
from tapster.native.cache.planning.plan import Run
from tapster.native.cache.pools.pool import Pool
from tapster.native.cache.pools.spacing import keep_checkpoint
from tapster.native.libllama.context import Context
from tapster.native.libllama.vocabulary import Vocabulary


class SnapshotPool(Pool):
    shares_blocks = False
    sequences_per_lease = 1
    block_cells = sys.maxsize

    def __init__(self, context: Context, vocabulary: Vocabulary, checkpoint_bytes: int) -> None:
        super().__init__(context, context.sequences)
        self.turn_ends = vocabulary
        self._checkpoint_bytes = checkpoint_bytes
        self._before_trial: Bytes | None = None

    def ends(self, entry: Entry) -> list[int]:
        return sorted({*entry.checkpoints, len(entry.tokens)})

    def save(self, entry: Entry, start: int, stop: int) -> None:
        assert entry.sequence is not None
        if not entry.extents:
            block = RamBlock(self.context.save(entry.sequence))
            entry.extents = [Extent(0, len(entry.tokens), 0, block)]

    def copy_of(self, entry: Entry, length: int) -> Entry:
        copy = Entry(entry.owner, entry.tokens.copy(), entry.exact, entry.adapters, entry.sequence)
        self.save(copy, 0, length)
        copy.sequence, copy.checkpoints = None, dict(entry.checkpoints)
        return copy

    def cells_to_load(self, source: Entry) -> int:
        return source.cells

    def load(self, lease: Lease, runs: Sequence[tuple[Run, Entry]], donor: Entry | None) -> None:
        lease.entry.sequence = self.take_sequence() if donor is None else donor.sequence
        for run, source in runs:
            if source is donor:
                source.sequence = None
            else:
                self.context.restore(lease.sequence, source.extents[0].block.load().data)
            lease.entry.checkpoints, lease.entry.extents = dict(source.checkpoints), []
            if run.length < len(source.tokens):
                self.cut(lease, run.length)
            lease.grow_to(run.length)

    def cut(self, lease: Lease, length: int) -> int:
        earlier = {at: state for at, state in lease.entry.checkpoints.items() if at <= length}
        kept = max(earlier, default=0)
        if earlier:
            self.context.restore(lease.sequence, earlier[kept].load().data, partial=True)
        self.context.remove(lease.sequence, kept)
        lease.entry.checkpoints = earlier
        return kept

    def begin_trial(self, lease: Lease) -> None:
        self._before_trial = self.context.save(lease.sequence, partial=True)

    def end_trial(self, lease: Lease, tried: int, right: int) -> int:
        state, self._before_trial = self._before_trial, None
        if right == tried:
            return right
        assert state is not None
        self.context.restore(lease.sequence, state, partial=True)
        return super().end_trial(lease, tried, 0)

    def advance(self, lease: Lease) -> None:
        if lease.length in lease.checkpoints_due and lease.length not in lease.entry.checkpoints:
            state = RamBlock(self.context.save(lease.sequence, partial=True))
            keep_checkpoint(lease, state, self._checkpoint_bytes)
