"""The pool of a model with plain attention, where any span of cells can be cut out and kept."""

from collections.abc import Callable, Iterator, Sequence

from tapster.native.arrays import Bytes, Logits
from tapster.native.cache.blocks import Extent, RamBlock, clip, gaps, without
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease, StagedRun
from tapster.native.cache.planning.plan import Ends, Run
from tapster.native.cache.pools.editing import StateEditor
from tapster.native.cache.pools.pool import Pool
from tapster.native.libllama.context import Context
from tapster.native.picture_tokens import cells_of

_SCRAP_CELLS = 32


def sequences_needed(parallel: int) -> int:
    # The last is the scratch sequence.
    return SpanPool.sequences_per_lease * parallel + 1


class SpanPool(Pool):
    # The request's own, and one for its staged runs.
    sequences_per_lease = 2

    def __init__(
        self, context: Context, block_cells: int, spare_cells: int, editor: StateEditor | None
    ) -> None:
        """With an `editor`, cells move by way of their saved state, and never in the pool."""
        super().__init__(context, context.sequences - 1)
        self._scratch = context.sequences - 1
        self.block_cells, self._spare_cells, self._editor = block_cells, spare_cells, editor
        self.moves_cells = editor is None

    def ends(self, entry: Entry) -> Ends | None:
        return self._outside_pictures(entry, None)

    def save(self, entry: Entry, start: int, stop: int) -> None:
        assert entry.sequence is not None
        for gap_start, gap_stop in list(gaps(entry.extents, start, stop)):
            for low in range(gap_start, gap_stop, self.block_cells):
                high = min(low + self.block_cells, gap_stop)
                self.context.share(entry.sequence, self._scratch, low, high)
                block = RamBlock(self.context.save(self._scratch))
                self.context.remove(self._scratch)
                entry.extents.append(Extent(low, high, low, block))

    def copy_of(self, entry: Entry, length: int) -> Entry:
        self.save(entry, 0, length)
        tokens, extents = entry.tokens[:length].copy(), clip(entry.extents, 0, length)
        return Entry(entry.owner, tokens, min(entry.exact, length), entry.adapters, extents=extents)

    def load(self, lease: Lease, runs: Sequence[tuple[Run, Entry]], donor: Entry | None) -> None:
        in_place = self._pick_in_place(runs, donor)
        lease.entry.sequence = self.take_sequence() if donor is None else donor.sequence
        lease.staging = self.take_sequence()
        kept = self._stage_in_place(lease, lease.staging, in_place)
        self.context.remove(lease.sequence, kept)
        if donor is not None:
            donor.sequence = None
        for run, source in runs:
            extents = clip(
                source.extents, run.origin, run.origin + run.length, run.target - run.origin
            )
            if run not in in_place:
                self._restore(extents, lease.staging)
            if source.is_provisional:
                # It may have grown by a word at a time. Such scraps are saved again as one block.
                extents = [e for e in extents if e.stop - e.start >= _SCRAP_CELLS]
            lease.staged.append(StagedRun(run.target, run.end, extents))

    def _pick_in_place(self, runs: Sequence[tuple[Run, Entry]], donor: Entry | None) -> list[Run]:
        picked: list[Run] = []
        for run, source in runs:
            if source is not donor:
                continue
            start, stop = run.origin, run.origin + run.length
            # A cell has one position, so text that the prompt repeats needs a copy.
            is_repeated = any(o.origin < stop and start < o.origin + o.length for o in picked)
            if is_repeated or (self._editor and run.origin != run.target):
                self.save(source, start, stop)
            else:
                picked.append(run)
        return picked

    def _stage_in_place(self, lease: Lease, staging: int, runs: list[Run]) -> int:
        """Returns how many leading cells stay where they are."""
        kept = 0
        for run in runs:
            if run.origin == run.target == kept:
                kept = run.end
                continue
            stop = run.origin + run.length
            self.context.hand_over(lease.sequence, self._scratch, run.origin, stop)
            self.context.shift(self._scratch, run.target - run.origin)
            self.context.hand_over(self._scratch, staging)
        return kept

    def _restore(self, extents: Sequence[Extent], sequence: int) -> None:
        for _ in self._each_in_scratch(sorted(extents, key=lambda extent: extent.start)):
            self.context.hand_over(self._scratch, sequence)

    def _own_cells(self, extent: Extent, is_window: bool) -> Bytes:
        next(self._each_in_scratch([extent.unmoved]))
        data = self.context.save(self._scratch)
        self.context.remove(self._scratch)
        return data

    def _each_in_scratch(self, extents: Sequence[Extent]) -> Iterator[None]:
        if self._editor:
            for cells in self._editor.moved(extents):
                self.context.restore(self._scratch, cells)
                yield
            return
        for extent in extents:
            self.context.restore(self._scratch, extent.block.load().data)
            self.context.remove(self._scratch, 0, extent.origin)
            self.context.remove(self._scratch, extent.unmoved.stop)
            self.context.shift(self._scratch, extent.start - extent.origin)
            yield

    def cut(self, lease: Lease, length: int) -> int:
        self.context.remove(lease.sequence, length)
        lease.entry.extents = clip(lease.entry.extents, 0, length)
        return length

    def advance(self, lease: Lease) -> None:
        if lease.staging is None:
            return
        # libllama only appends to a sequence, so each run waits for the text before it.
        while lease.staged and lease.staged[0].start == lease.length:
            run = lease.staged.popleft()
            self.context.hand_over(lease.staging, lease.sequence, run.start, run.stop)
            lease.entry.extents += run.extents
            lease.grow_to(run.stop)
        if not lease.staged:
            self.give_back(lease.staging)
            lease.staging = None

    def heal(
        self, entry: Entry, stop: int, interrupted: Callable[[], bool], *, wants_logits: bool
    ) -> Logits | None:
        assert entry.sequence is not None
        start = entry.exact
        end = min(stop, start + self._spare_cells)
        part = entry.slice(start, end, wants_logits=wants_logits and end == stop)
        part = self.narrowed(part, entry.tokens)
        end = start + len(part.tokens)
        # The slice's old cells wait with the rest, in the spare room, until the new ones exist.
        # Those of a picture that is larger than that room wait in RAM.
        waits_in_ram = cells_of(part.tokens) > self._spare_cells
        if waits_in_ram:
            self.save(entry, start, end)
            self.context.remove(entry.sequence, start, end)
        self.context.hand_over(entry.sequence, self._scratch, start)
        is_done, logits = self.context.decode_unless(part, interrupted)
        if is_done:
            self.context.remove(self._scratch, start, end)
            entry.extents, entry.exact = without(entry.extents, start, end), end
        else:
            self.context.remove(entry.sequence, start)
        self.context.hand_over(self._scratch, entry.sequence)
        if waits_in_ram and not is_done:
            self._restore(clip(entry.extents, start, end), entry.sequence)
        return logits
