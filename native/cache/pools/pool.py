"""The KV pool: hands out sequences and copies their cells out and back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from tapster.native.arrays import Bytes, Logits, Tokens
from tapster.native.cache.blocks import Extent, RamBlock
from tapster.native.cache.entry import Entry
from tapster.native.cache.gallery import Gallery
from tapster.native.cache.lease import Lease
from tapster.native.cache.planning.costs import UNTIMED, CellSizes, Costs
from tapster.native.cache.planning.plan import Ends, Run
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.cache.pools.spacing import EDGE_MARGIN, checkpoints_for, spread
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.meters import Price
from tapster.native.picture_tokens import whole_tiles

# A block may be restored whole and then trimmed, so the pool has this many cells to spare.
BLOCK_CELLS = 256
# It stands in for a GPU's price until the first step has been timed.
_GPU_STEP = Price(call=0.02, unit=0.0005)


class Pool(ABC):
    # Whether an old version of a chat costs little to keep beside the new one.
    shares_blocks: ClassVar[bool] = True
    sequences_per_lease: ClassVar[int]
    # The most cells that are saved at once.
    block_cells: int
    # Set for a model that can go back only to checkpoints, which it takes where turns end.
    turn_ends: Vocabulary | None = None
    moves_cells = False
    sizes = CellSizes()
    # Without prices, what is reused and kept does not depend on the machine's speed.
    is_priced = True

    def __init__(self, context: Context, sequences: int) -> None:
        self.context = context
        # Set for a model that sees pictures.
        self.gallery: Gallery | None = None
        self._sequences = sequences
        self.free_sequences = list(range(sequences))

    @property
    def timed_costs(self) -> Costs | None:
        meters = self.context.meters
        step = meters.step.price or (_GPU_STEP if self.context.is_on_gpu else None)
        copies = (meters.save, meters.restore, meters.turn, meters.read)
        save, restore, turn, read = (meter.price or Price() for meter in copies)
        batch, short = self.context.batch_size, meters.short_step.price
        if step is None:
            return None
        return Costs(step, short, batch, save, restore, turn, read, self.sizes, self.moves_cells)

    @property
    def costs(self) -> Costs:
        return (self.timed_costs if self.is_priced else None) or UNTIMED

    def take_sequence(self) -> int:
        if len(self.free_sequences) == self._sequences:
            # Cells fill from the start again, so a cold prompt rounds the same way every time.
            self.reset()
        return self.free_sequences.pop()

    def give_back(self, sequence: int) -> None:
        self.context.remove(sequence)
        self.free_sequences.append(sequence)

    def evict(self, entry: Entry) -> None:
        assert entry.sequence is not None
        self.give_back(entry.sequence)
        entry.sequence = entry.healed_cells = None

    def reset(self) -> None:
        self.context.clear()
        self.free_sequences = list(range(self._sequences))

    def narrowed(self, part: Slice, tokens: Tokens) -> Slice:
        """A slice of these tokens as it can be evaluated. A picture may change where it stops."""
        return self.gallery.narrowed(part, tokens) if self.gallery else part

    def _outside_pictures(self, entry: Entry, ends: Ends | None) -> Ends | None:
        if not (self.gallery and (spans := whole_tiles(entry.tokens))):
            return ends
        kept = np.arange(1, len(entry.tokens) + 1) if ends is None else np.asarray(ends, np.intp)
        for start, stop in spans:
            kept = kept[(kept <= start) | (kept >= stop)]
        return kept

    @property
    def has_checkpoints(self) -> bool:
        return self.turn_ends is not None

    def plan_checkpoints(self, lease: Lease, edges: Sequence[int]) -> None:
        """`edges` are the places where its chat has just changed."""
        if ends := self.turn_ends:
            lease.entry.edges = {at - EDGE_MARGIN for at in edges if at > TUNING.shortest_run}
            due = checkpoints_for(lease.goal, ends.endings, ends.newline)
            lease.checkpoints_due = spread(due, self.costs.checkpoint_distance) | lease.entry.edges

    def want_checkpoint(self, lease: Lease, length: int) -> None:
        if self.has_checkpoints:
            lease.checkpoints_due.add(length)

    @abstractmethod
    def ends(self, entry: Entry) -> Ends | None:
        """The lengths at which a run of the entry can end; None if any will do."""

    @abstractmethod
    def save(self, entry: Entry, start: int, stop: int) -> None:
        """Copies out what a run of these positions needs."""

    def save_chat(self, entry: Entry) -> None:
        """Copies out what its next turn is likely to need."""
        self.save(entry, 0, len(entry.tokens))

    def thin_out(self, entry: Entry) -> None:  # noqa: B027
        """Keeps its saved state within its share of RAM. No plan may be counting on it."""

    def compact(self, entry: Entry) -> None:
        """Leaves only its own cells in its blocks. Others may be of text that was taken back."""
        for extents, is_window in ((entry.extents, False), (entry.window, True)):
            extents[:] = [
                replace(
                    extent, block=RamBlock(self._own_cells(extent, is_window)), is_partial=False
                )
                if extent.is_partial
                else extent
                for extent in extents
            ]

    def _own_cells(self, extent: Extent, is_window: bool) -> Bytes:
        """As they are numbered in its block."""
        raise NotImplementedError("A pool that saves only whole sequences has no partial blocks.")

    @abstractmethod
    def copy_of(self, entry: Entry, length: int) -> Entry:
        """A saved entry that holds at least this much of a running request's."""

    def cells_to_load(self, source: Entry) -> int:
        """Free cells that reusing a part of the source takes, whatever the prompt's length."""
        return 0

    @abstractmethod
    def load(self, lease: Lease, runs: Sequence[tuple[Run, Entry]], donor: Entry | None) -> None:
        """Bring runs to the lease: from the cells of `donor`, which loses them, or from extents."""

    @abstractmethod
    def cut(self, lease: Lease, length: int) -> int:
        """Drop the lease's cells from `length` on, or from earlier. Returns how many stay."""

    @abstractmethod
    def advance(self, lease: Lease) -> None:
        """Do what is due now that the lease has grown."""

    def begin_trial(self, lease: Lease) -> None:  # noqa: B027
        """Call it before evaluating tokens that may be taken back at once."""

    def end_trial(self, lease: Lease, tried: int, right: int) -> int:
        """Takes back all but the first `right` of them. Returns how many stay, which may be 0."""
        self.context.remove(lease.sequence, lease.length + right)
        return right

    def is_ready_to_heal(self, entry: Entry) -> bool:
        return entry.sequence is not None

    def begin_healing(self, entry: Entry, cells: int) -> None:  # noqa: B027
        """The pool now holds this many of its cells."""

    def cells_to_heal_from(self, entry: Entry) -> int:
        """How many of a saved entry's cells the pool must hold while it heals."""
        return len(entry.tokens)

    def heal(
        self, entry: Entry, stop: int, interrupted: Callable[[], bool], *, wants_logits: bool
    ) -> Logits | None:
        """Evaluate the first tokens that are not exact again, up to `stop` at most."""
        raise NotImplementedError("A pool that never splices has nothing to heal.")
