"""Carries plans out, and moves idle chats between the pool, RAM and disk."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from tapster.native.arrays import Tokens
from tapster.native.cache.blocks import Block, RamBlock, clip
from tapster.native.cache.disk_file import UnreadableFile
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease
from tapster.native.cache.plan import Plan, Run, Source, Tier
from tapster.native.cache.planner import plan_reuse
from tapster.native.cache.pool import Pool
from tapster.native.cache.span_pool import SpanPool
from tapster.native.cache.store import SUPERSEDING_SHARE, Store

# Each planned run, with the entry that holds its cells.
Runs = list[tuple[Run, Entry]]


def _reused_tokens(entry: Entry, runs: Runs) -> int:
    return sum(run.length for run, source in runs if source is entry)


def _is_superseded(entry: Entry, runs: Runs) -> bool:
    """Whether the new prompt holds so much of the entry that it is the same chat's next version."""
    return _reused_tokens(entry, runs) >= SUPERSEDING_SHARE * len(entry.tokens)


class Cache:
    def __init__(self, pool: Pool, store: Store, capacity: int) -> None:
        self.pool = pool
        self.store = store
        self.capacity = capacity

    def open(
        self, prompt: Tokens, owner: str, room: int, *, reuse: bool, splice_ban: str | None
    ) -> Lease:
        """Starts a lease that may use `room` cells, which the prompt must fit in."""
        plan, runs = self._plan(prompt, owner, room, splice_ban) if reuse else (Plan(), [])
        lease = Lease(prompt, owner, self.capacity)
        lease.checkpoints_due = self.pool.checkpoints_due(prompt)
        self._load(lease, runs, room)
        lease.entry.exact = lease.exact_tokens = plan.exact
        lease.moved_tokens = lease.length - plan.exact
        lease.moved_spans = tuple(
            (max(run.target, plan.exact), run.end) for run in plan.runs if run.end > plan.exact
        )
        lease.no_splice_reason = plan.no_splice_reason
        return lease

    def _plan(self, prompt: Tokens, owner: str, room: int, ban: str | None) -> tuple[Plan, Runs]:
        while True:
            stored = [
                (entry, tier)
                for entry, tier in self.store.owned_by(owner)
                if self.pool.cells_to_load(entry) <= room
            ]
            plan = plan_reuse(prompt, [self._as_source(*placed) for placed in stored], ban)
            runs = [(run, stored[run.source][0]) for run in plan.runs]
            try:
                return plan, [
                    (run, self._read(run, entry) if stored[run.source][1] is Tier.DISK else entry)
                    for run, entry in runs
                ]
            except UnreadableFile as error:
                assert self.store.disk
                self.store.disk.discard(error)

    def _as_source(self, entry: Entry, tier: Tier) -> Source:
        checkpoints = (*entry.checkpoints, len(entry.tokens)) if self.pool.uses_snapshots else None
        return Source(entry.tokens, entry.anchors, entry.exact, tier, checkpoints)

    @staticmethod
    def _read(run: Run, entry: Entry) -> Entry:
        """Reads and checks what the run needs before any cell is touched."""
        extents = clip(entry.extents, run.origin, run.origin + run.length)
        checkpoints = {at: state for at, state in entry.checkpoints.items() if at <= run.length}
        needed = {*(extent.block for extent in extents), *checkpoints.values()}
        loaded: dict[Block, RamBlock] = {block: block.load() for block in needed}
        return replace(
            entry,
            extents=[replace(extent, block=loaded[extent.block]) for extent in extents],
            checkpoints={at: loaded[state] for at, state in checkpoints.items()},
        )

    def _load(self, lease: Lease, runs: Runs, room: int) -> None:
        """Gives the lease the cells of its runs, and leaves it room for the rest of its tokens."""
        needed = max([lease.goal_length, *(self.pool.cells_to_load(entry) for _, entry in runs)])
        spare_cells = room - needed
        donor = self._choose_donor(runs, spare_cells)
        if donor and self._is_worth_saving(donor, runs):
            self._save(donor)
        self._save_runs_to_copy(runs, donor)
        self._clear_pool(donor, spare_cells)
        self.pool.load(lease, runs, donor)
        self.pool.advance(lease)
        if donor and donor.unsaved:
            self.store.entries.remove(donor)
        self.store.trim()

    def _choose_donor(self, runs: Runs, spare_cells: int) -> Entry | None:
        """The chat in the pool that hands its cells over, which spares copying them."""
        residents = self.store.residents
        donor = max(residents, key=lambda entry: _reused_tokens(entry, runs), default=None)
        if donor is None or not _reused_tokens(donor, runs):
            return None
        would_leave_memory = not (_is_superseded(donor, runs) or self._fits_ram(donor))
        pool_holds_both = len(donor.tokens) <= spare_cells
        return None if would_leave_memory and pool_holds_both else donor

    def _is_worth_saving(self, donor: Entry, runs: Runs) -> bool:
        if not _is_superseded(donor, runs):
            return self._fits_ram(donor) or self.store.disk is not None
        # An old version shares its blocks with the new one, but a snapshot is a whole copy.
        return self._fits_ram(donor) and not self.pool.uses_snapshots

    def _save_runs_to_copy(self, runs: Runs, donor: Entry | None) -> None:
        """Runs from the pool's other chats reach the lease by way of saved blocks."""
        for run, source in runs:
            if source is not donor and source.sequence is not None:
                self.pool.save(source, run.origin, run.origin + run.length)

    def _clear_pool(self, donor: Entry | None, spare_cells: int) -> None:
        others = [entry for entry in self.store.residents if entry is not donor]
        # Idle cells slow every step, so a chat leaves the pool as soon as RAM can hold it.
        for entry in others:
            if self._fits_ram(entry):
                self._move_out(entry)
        sequences = self.pool.sequences_per_lease
        if donor:
            # Its own sequence passes to the lease.
            sequences -= 1
        self._make_room(others, spare_cells, sequences)

    def make_room(self, cells: int) -> None:
        """Leaves idle chats no more than this many cells."""
        residents = self.store.residents
        if sum(len(entry.tokens) for entry in residents) > cells:
            self._make_room(residents, cells, 0)
            self.store.trim()

    def _make_room(self, candidates: Iterable[Entry], cells: int, sequences: int) -> None:
        residents = [entry for entry in candidates if entry.sequence is not None]
        while residents and (
            sum(len(entry.tokens) for entry in residents) > cells
            or len(self.pool.free_sequences) < sequences
        ):
            self._move_out(residents.pop(0))

    def _move_out(self, entry: Entry) -> None:
        if self.store.disk or self._fits_ram(entry):
            self._save(entry)
        self.pool.evict(entry)
        if entry.unsaved:
            self.store.entries.remove(entry)

    def _save(self, entry: Entry) -> None:
        self.pool.save(entry, 0, len(entry.tokens))

    def _fits_ram(self, entry: Entry) -> bool:
        assert entry.sequence is not None
        return self.pool.context.saved_size(entry.sequence) <= self.store.ram_budget

    def advance(self, lease: Lease, evaluated: int) -> None:
        """Records tokens once their decode has succeeded."""
        if not lease.prompt_is_read:
            lease.evaluated_tokens += evaluated
        if lease.entry.exact == lease.length:
            lease.entry.exact += evaluated
        lease.grow_to(lease.length + evaluated)
        lease.prompt_is_read |= lease.length == lease.prompt_length
        before = lease.length
        self.pool.advance(lease)
        lease.moved_tokens += lease.length - before

    def share_prefix(self, lease: Lease, length: int) -> bool:
        """Stores a running request's first tokens for others. False until it has got that far."""
        if lease.length < length:
            if self.pool.uses_snapshots and length not in lease.checkpoints_due:
                lease.checkpoints_due.append(length)
            return False
        if length > lease.published and self._fits_ram(lease.entry):
            lease.published = length
            self.store.entries.append(self.pool.copy_of(lease.entry, length))
            self.store.trim()
        return True

    def forget(self, owner: str) -> None:
        for entry in [entry for entry in self.store.entries if entry.owner == owner]:
            if entry.sequence is not None:
                self.pool.evict(entry)
            self.store.entries.remove(entry)
        if self.store.disk:
            self.store.disk.forget(owner)

    def rewind(self, lease: Lease) -> None:
        """After tokens were taken back. The last that stays runs again, for its logits."""
        lease.grow_to(self.pool.cut(lease, lease.goal_length - 1))
        lease.entry.exact = min(lease.entry.exact, lease.length)

    def park(self, lease: Lease) -> None:
        if lease.length:
            self._save(lease.entry)
        self.pool.evict(lease.entry)

    def resume(self, lease: Lease, room: int) -> None:
        parked = replace(lease.entry)
        lease.entry.extents = []
        lease.grow_to(0)
        runs = [(Run(0, 0, 0, len(parked.tokens)), parked)] if len(parked.tokens) else []
        self._load(lease, runs, room)

    def close(self, lease: Lease, *, keep: bool) -> None:
        """Ends a lease. What it evaluated stays cached, however it ended."""
        if lease.staging is not None:
            self.pool.give_back(lease.staging)
        if keep and lease.length:
            lease.entry.tokens = lease.entry.tokens.copy()
            self.store.add(lease.entry)
            self.store.trim()
        elif lease.entry.sequence is not None:
            self.pool.evict(lease.entry)

    def save_next_block(self) -> bool:
        """Saves ahead of need, so that the next request does not wait for the copy."""
        block = self.pool.block_cells
        for entry in self.store.residents:
            for start, stop in entry.unsaved:
                # Healing is about to lengthen a gap that ends where it stands.
                growing = stop == entry.exact < len(entry.tokens) and stop - start < block
                if not growing and self._fits_ram(entry):
                    self.pool.save(entry, start, min(stop, start + block))
                    self.store.trim()
                    return bool(entry.extents)
        return False

    @property
    def unhealed(self) -> int:
        """Tokens of the latest chat that are not exact, while it is in the pool."""
        latest = self.store.entries[-1] if self.store.entries else None
        if latest is None or latest.sequence is None:
            return 0
        return len(latest.tokens) - latest.exact

    def heal(self, count: int, interrupted: Callable[[], bool]) -> None:
        assert isinstance(self.pool, SpanPool)
        self.pool.heal(self.store.entries[-1], count, interrupted)

    def write_next_entry(self) -> bool:
        """Writes one chat that the disk lacks."""
        disk, waiting = self.store.disk, self.store.worth_writing()
        if disk is None or not waiting:
            return False
        if waiting[0].sequence is not None:
            self._save(waiting[0])
        disk.write(waiting[0])
        self.store.trim()
        return True

    def reset_pool(self) -> None:
        """After a failure nothing in the pool is trusted. Saved entries are still good."""
        for entry in self.store.residents:
            entry.sequence = None
            if entry.unsaved:
                self.store.entries.remove(entry)
        self.pool.reset()
