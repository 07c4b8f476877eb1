"""Carries plans out, and moves idle chats between the pool, RAM and disk."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tapster.native.adapters import Adapters
from tapster.native.arrays import Tokens
from tapster.native.backend import Forgetting
from tapster.native.cache.blocks import Block, RamBlock, clip, gaps
from tapster.native.cache.disk.disk_file import UnreadableFile
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease
from tapster.native.cache.planning.changes.outline import Outliner
from tapster.native.cache.planning.changes.review import Sender
from tapster.native.cache.planning.chooser import Chooser
from tapster.native.cache.planning.plan import Plan, Run, Source, SpliceRules, Tier
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.cache.pools.pool import Pool
from tapster.native.cache.pools.spacing import REPLY_STEP
from tapster.native.cache.store import Store
from tapster.native.errors import RestoreFailed
from tapster.native.meters import Price

# Each planned run, with the entry that holds its cells.
Runs = list[tuple[Run, Entry]]
_UNKNOWN = Sender()
# A request may wait this long for its chat's last version to be kept.
_KEEPING_SECONDS = 0.03


def _reused_tokens(entry: Entry, runs: Runs) -> int:
    return sum(run.length for run, source in runs if source is entry)


def _unsaved_tokens(entry: Entry) -> int:
    return sum(stop - start for start, stop in entry.unsaved)


def _is_superseded(entry: Entry, runs: Runs) -> bool:
    """Whether the new prompt holds so much of the entry that it is the same chat's next version."""
    return _reused_tokens(entry, runs) >= TUNING.same_chat_share * len(entry.tokens)


class Cache:
    def __init__(self, pool: Pool, store: Store, capacity: int, outliner: Outliner) -> None:
        self._chooser = Chooser(outliner)
        self.pool = pool
        self.store = store
        self.capacity = capacity

    def open(
        self,
        prompt: Tokens,
        owner: str,
        room: int,
        *,
        reuse: bool,
        rules: SpliceRules,
        adapters: Adapters = (),
        is_provisional: bool = False,
        sender: Sender = _UNKNOWN,
    ) -> Lease:
        """Starts a lease that may use `room` cells, which the prompt must fit in."""
        lease = Lease(prompt, owner, self.capacity, adapters)
        lease.entry.is_provisional = is_provisional
        plan, runs = self._plan(lease, room, rules, sender) if reuse else (Plan(), [])
        self.pool.plan_checkpoints(lease, plan.edges)
        lease.sources = [source for _, source in runs]
        self._load(lease, runs, room)
        lease.entry.exact = lease.exact_tokens = plan.exact
        lease.moved_tokens = lease.length - plan.exact
        lease.moved_spans = tuple(
            (max(run.target, plan.exact), run.end) for run in plan.runs if run.end > plan.exact
        )
        lease.no_splice_reason = plan.no_splice_reason
        lease.token_seconds = (self.pool.context.meters.step.price or Price()).unit
        return lease

    def _plan(
        self, lease: Lease, room: int, rules: SpliceRules, sender: Sender
    ) -> tuple[Plan, Runs]:
        new = lease.entry
        if self.store.disk:
            self.store.disk.delete_expired()
        while True:
            stored = [
                (entry, tier)
                for entry, tier in self.store.alike(new.owner, new.adapters)
                if self.pool.cells_to_load(entry) <= room
            ]
            offered = [(entry, self._as_source(entry, tier)) for entry, tier in stored]
            plan, lease.changes, new.lineage, lease.previous = self._chooser.choose(
                lease.goal, offered, rules, sender
            )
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
        ends, unsaved = self.pool.ends(entry), _unsaved_tokens(entry) if tier is Tier.POOL else 0
        return Source(entry.tokens, entry.anchors, entry.exact, tier, ends, unsaved)

    def _read(self, run: Run, entry: Entry) -> Entry:
        """Reads and checks what the run needs before any cell is touched."""
        start, stop = run.origin, run.origin + run.length
        # Earlier windows and checkpoints serve only a later turn.
        is_thrifty = not self.pool.costs.saves_on_the_way
        first = max(start, stop - max(1, self.pool.sizes.window)) if is_thrifty else start
        part = replace(
            entry,
            extents=clip(entry.extents, start, stop),
            window=clip(entry.window, first, stop),
            checkpoints={
                at: state for at, state in entry.checkpoints.items() if first < at <= stop
            },
        )
        with self.pool.context.meters.read.timing(sum(block.size for block in part.blocks)):
            loaded: dict[Block, RamBlock] = {block: block.load() for block in part.blocks}
        return replace(
            part,
            extents=[replace(extent, block=loaded[extent.block]) for extent in part.extents],
            window=[replace(extent, block=loaded[extent.block]) for extent in part.window],
            checkpoints={at: loaded[state] for at, state in part.checkpoints.items()},
        )

    def _load(self, lease: Lease, runs: Runs, room: int) -> None:
        """Gives the lease the cells of its runs, and leaves it room for the rest of its tokens."""
        needed = max([lease.goal_cells, *(self.pool.cells_to_load(entry) for _, entry in runs)])
        spare_cells = room - needed
        donor = self._choose_donor(runs, spare_cells)
        if donor and self._is_worth_saving(donor, lease, runs):
            self._save(
                donor, is_current=lease.entry.is_provisional or not _is_superseded(donor, runs)
            )
        self._save_runs_to_copy(runs, donor)
        self._clear_pool(donor, spare_cells)
        with self._discarding_on_failure(lease):
            for run, source in runs:
                if source is not donor and any(
                    gaps(source.extents, run.origin, run.origin + run.length)
                ):
                    raise RestoreFailed("A saved chat lacks some of its cells.")
            self.pool.load(lease, runs, donor)
            self.pool.advance(lease)
        if donor and donor.unsaved:
            self.store.entries.remove(donor)
        self.store.trim()

    @contextmanager
    def _discarding_on_failure(self, lease: Lease) -> Iterator[None]:
        """Or every later request would plan with the same cells, and fail as well."""
        try:
            yield
        except RestoreFailed:
            for source in lease.sources:
                self.store.discard(source)
            raise
        if not lease.staged:
            lease.sources = []

    def _choose_donor(self, runs: Runs, spare_cells: int) -> Entry | None:
        """The chat in the pool that hands its cells over, which spares copying them."""
        residents = self.store.residents
        donor = max(residents, key=lambda entry: _reused_tokens(entry, runs), default=None)
        if donor is None or not _reused_tokens(donor, runs):
            return None
        would_leave_memory = not (_is_superseded(donor, runs) or self._fits_ram(donor))
        pool_holds_both = donor.cells <= spare_cells
        return None if would_leave_memory and pool_holds_both else donor

    def _is_worth_saving(self, donor: Entry, lease: Lease, runs: Runs) -> bool:
        if donor.gives_way_to(lease.goal):
            return False
        if not _is_superseded(donor, runs):
            return self._fits_ram(donor) or self.store.disk is not None
        # What is provisional may never be asked for, so whatever it is made from must stay.
        is_wanted = lease.entry.is_provisional or self._is_cheap_to_keep(donor, runs)
        return is_wanted and self._fits_ram(donor)

    def _is_cheap_to_keep(self, donor: Entry, runs: Runs) -> bool:
        if not self.pool.shares_blocks or (costs := self.pool.costs).saves_on_the_way:
            return self.pool.shares_blocks
        # The runs that move are saved in any case.
        moved = [] if costs.moves_in_pool else [pair for pair in runs if pair[0].target]
        seconds = costs.saving(max(0, _unsaved_tokens(donor) - _reused_tokens(donor, moved)))
        own = len(donor.tokens) - _reused_tokens(donor, runs)
        return own >= TUNING.shortest_run and seconds <= _KEEPING_SECONDS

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
        if sum(entry.cells for entry in residents) > cells:
            self._make_room(residents, cells, 0)
            self.store.trim()

    def _make_room(self, candidates: Iterable[Entry], cells: int, sequences: int) -> None:
        residents = [entry for entry in candidates if entry.sequence is not None]
        while residents and (
            sum(entry.cells for entry in residents) > cells
            or len(self.pool.free_sequences) < sequences
        ):
            self._move_out(residents.pop(0))

    def _move_out(self, entry: Entry) -> None:
        if self.store.disk or self._fits_ram(entry):
            self._save(entry)
        self.pool.evict(entry)
        if entry.unsaved:
            self.store.entries.remove(entry)

    def _save(self, entry: Entry, *, is_current: bool = True) -> None:
        if is_current:
            self.pool.save_chat(entry)
        else:
            self.pool.save(entry, 0, len(entry.tokens))

    def _fits_ram(self, entry: Entry, beside: int = 0) -> bool:
        assert entry.sequence is not None
        return self.pool.context.saved_size(entry.sequence) + beside <= self.store.ram_budget

    def advance(self, lease: Lease, evaluated: int) -> None:
        """Records tokens once their decode has succeeded."""
        if not lease.prompt_is_read:
            lease.evaluated_tokens += evaluated
        if lease.entry.exact == lease.length:
            lease.entry.exact += evaluated
        lease.grow_to(lease.length + evaluated)
        lease.prompt_is_read |= lease.length == lease.prompt_length
        before, written = lease.length, lease.length - lease.prompt_length
        has_passed_a_step = written >= REPLY_STEP and written % REPLY_STEP < evaluated
        if lease.rewinds and has_passed_a_step:
            self.pool.want_checkpoint(lease, lease.length)
        with self._discarding_on_failure(lease):
            self.pool.advance(lease)
        lease.moved_tokens += lease.length - before

    def share_prefix(self, lease: Lease, length: int) -> bool:
        """Stores a running request's first tokens for others. False until it has got that far."""
        if lease.length < length:
            self.pool.want_checkpoint(lease, length)
            return False
        if length > lease.published and self._fits_ram(lease.entry):
            lease.published = length
            copy = self.pool.copy_of(lease.entry, length)
            copy.lineage, copy.may_be_written = lease.entry.lineage, lease.entry.may_be_written
            self.store.entries.append(copy)
            self.store.trim()
        return True

    def drop(self, entry: Entry) -> None:
        if entry.sequence is not None:
            self.pool.evict(entry)
        if entry in self.store.entries:
            self.store.entries.remove(entry)

    def forget(self, forgetting: Forgetting) -> None:
        for entry in [entry for entry in self.store.entries if forgetting.covers(entry.owner)]:
            if forgetting.keeps_prefix:
                entry.is_retracted, entry.spliced_reply = True, None
            else:
                self.drop(entry)
        if self.store.disk:
            self.store.disk.forget(forgetting.owner)
        if self.pool.gallery:
            self.pool.gallery.forget(forgetting.covers)

    def rewind(self, lease: Lease, length: int) -> None:
        """Goes back to this many cells, or as near below it as the model can."""
        lease.grow_to(self.pool.cut(lease, length))
        lease.entry.exact = min(lease.entry.exact, lease.length)

    def park(self, lease: Lease) -> None:
        if lease.length:
            self._save(lease.entry)
        self.pool.evict(lease.entry)

    def resume(self, lease: Lease, room: int) -> None:
        parked = replace(lease.entry)
        lease.entry.extents, lease.entry.window, lease.entry.checkpoints = [], [], {}
        lease.grow_to(0)
        runs = [(Run(0, 0, 0, len(parked.tokens)), parked)] if len(parked.tokens) else []
        self._load(lease, runs, room)

    def close(self, lease: Lease, *, keep: bool) -> None:
        """Ends a lease. What it evaluated stays cached, however it ended."""
        if lease.staging is not None:
            self.pool.give_back(lease.staging)
        if keep and lease.length:
            lease.entry.tokens, lease.entry.first_moved = (
                lease.entry.tokens.copy(),
                lease.entry.exact,
            )
            self.store.add(lease.entry, lease.previous)
            # It has taken from them what they were kept for.
            for entry, _ in self.store.alike(lease.entry.owner, lease.entry.adapters):
                if entry.is_retracted and not (
                    lease.entry.is_provisional and entry is lease.previous
                ):
                    self.drop(entry)
            self.store.trim()
        elif lease.entry.sequence is not None:
            self.pool.evict(lease.entry)

    def read_latest(self) -> bool:
        """False if there was nothing to do."""
        return any(map(self._chooser.read_ahead, self.store.entries[-1:]))

    def save_next_block(self) -> bool:
        """Saves ahead of need, so that the next request does not wait. It may leave a gap."""
        block = self.pool.block_cells
        for entry in self.store.residents:
            for start, stop in entry.unsaved:
                # Healing is about to lengthen a gap that ends where it stands, and the next
                # request may well replace the end of a provisional entry.
                is_growing = stop == entry.exact < len(entry.tokens) or entry.is_provisional
                if not (is_growing and stop - start < block) and self._fits_ram(entry):
                    self.pool.save(entry, start, min(stop, start + block))
                    self.pool.thin_out(entry)
                    self.store.trim()
                    return bool(entry.extents)
        return False

    @property
    def has_room_to_spare(self) -> bool:
        """Whether the pool can be used for other work, and no chat lose its place in memory."""
        return all(
            self._fits_ram(entry, beside=sum(state.size for state in entry.checkpoints.values()))
            for entry in self.store.residents
        )

    def can_heal(self, entry: Entry) -> bool:
        """Bringing a chat into the pool must not cost another its place in memory."""
        return entry.sequence is not None or self.has_room_to_spare

    def prepare_healing(self, entry: Entry) -> bool:
        """Puts what healing needs into the pool. False if the entry has had to go instead."""
        if self.pool.is_ready_to_heal(entry):
            return True
        if entry.sequence is not None:
            self._save(entry)
        length = self.pool.cells_to_heal_from(entry)
        lease = Lease(entry.tokens, entry.owner, self.capacity, entry.adapters)
        lease.sources = [entry]
        self._load(lease, [(Run(0, 0, 0, length), entry)] if length else [], self.capacity)
        if entry.sequence is not None:
            self.pool.evict(entry)
        entry.sequence = lease.sequence
        self.pool.begin_healing(entry, length)
        if entry not in self.store.entries:
            self.pool.evict(entry)
        return entry.sequence is not None

    def write_next_entry(self) -> bool:
        """Writes one chat that the disk lacks."""
        waiting = self.store.worth_writing()
        if self.store.disk is None or not waiting:
            return False
        if waiting[0].sequence is not None:
            self._save(waiting[0])
        self.store.write(waiting[0])
        self.store.trim()
        return True

    def reset_pool(self) -> None:
        """After a failure nothing in the pool is trusted. Saved entries are still good."""
        for entry in self.store.residents:
            entry.sequence = entry.healed_cells = None
            if entry.unsaved:
                self.store.entries.remove(entry)
        self.pool.reset()
