"""The idle entries, and which of them the RAM budget has room for."""

import time
from collections.abc import Callable

from tapster.native.adapters import Adapters
from tapster.native.arrays import shared_prefix_length
from tapster.native.cache.disk.folder import Disk
from tapster.native.cache.entry import Entry
from tapster.native.cache.planning.matching import WindowIndex
from tapster.native.cache.planning.plan import Tier

# Every entry is a candidate in every plan.
_MOST_ENTRIES = 256
# Old versions of a chat hold the lore that comes back and the other speakers' cards.
_MOST_SUPERSEDED = 48
# This many of them are worth more than any provisional entry.
_VALUED_SUPERSEDED = 6
# Those for this turn, and those for the last, from which they are quickly made.
_MOST_PROVISIONAL = 24


class Store:
    def __init__(
        self, ram_budget: int, disk: Disk | None, compact: Callable[[Entry], None]
    ) -> None:
        self._compact = compact
        self.ram_budget = ram_budget
        self.disk = disk
        # Oldest first. Each is in the pool, or fully saved, or both.
        self.entries: list[Entry] = []

    @property
    def residents(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.sequence is not None]

    @property
    def ram_used(self) -> int:
        return sum(block.size for block in set().union(*(entry.blocks for entry in self.entries)))

    def placed(self) -> list[tuple[Entry, Tier]]:
        """Newest first."""
        on_disk = list(self.disk.entries.values()) if self.disk else ()
        placed = [(entry, Tier.DISK) for entry in on_disk]
        placed += [(e, Tier.RAM if e.sequence is None else Tier.POOL) for e in self.entries]
        return placed[::-1]

    def alike(self, owner: str, adapters: Adapters) -> list[tuple[Entry, Tier]]:
        return [(entry, tier) for entry, tier in self.placed() if entry.is_like(owner, adapters)]

    def add(self, entry: Entry, previous: Entry | None = None) -> None:
        """`previous` is the version that it follows, however few tokens the two share."""
        index, entry.last_used = WindowIndex(entry.tokens), time.time_ns()
        for older, tier in self.alike(entry.owner, entry.adapters):
            if entry.is_provisional and not older.is_provisional:
                continue
            if not older.is_provisional and (older is previous or older.is_version_of(index)):
                older.superseded = True
                if self.disk:
                    self.disk.supersede(older)
            if tier is Tier.RAM and _replaces(entry, older):
                self.entries.remove(older)
        self.entries.append(entry)

    def adopt(self, entry: Entry) -> None:
        """It has been asked for after all, and is now the chat's latest version."""
        if entry in self.entries:
            self.entries.remove(entry)
            entry.is_provisional = False
            self.add(entry)

    def trim(self) -> None:
        """Drops what is provisional or old, then moves chats to disk, until the budget holds."""
        idle = [entry for entry in self.entries if entry.sequence is None]
        provisional = [entry for entry in idle if entry.is_provisional]
        superseded = [entry for entry in idle if entry.superseded]
        surplus = {*provisional[:-_MOST_PROVISIONAL], *superseded[:-_MOST_SUPERSEDED]}
        self.entries = [entry for entry in self.entries if entry not in surplus]
        if self._fits():
            return
        self._drop([*superseded[:-_VALUED_SUPERSEDED], *provisional])
        self._unsave([entry for entry in self.residents if entry.is_provisional])
        self._drop([*superseded, *idle])
        self._unsave(self.residents)

    def _drop(self, candidates: list[Entry]) -> None:
        for entry in (entry for entry in candidates if entry in self.entries):
            if self._fits():
                return
            if entry.belongs_on_disk:
                self.write(entry)
            self.entries.remove(entry)

    @property
    def is_writing(self) -> bool:
        return self.disk is not None and self.disk.is_writing

    def finish_writing(self) -> None:
        if self.disk:
            self.disk.finish_writing()

    def write(self, entry: Entry) -> None:
        if self.disk:
            self._compact(entry)
            self.disk.write(entry)

    def _unsave(self, residents: list[Entry]) -> None:
        for entry in residents:
            if self._over_budget() and entry.healed_cells is None:
                entry.extents, entry.window = [], []
                if entry.is_provisional:
                    entry.checkpoints = {}

    def discard(self, source: Entry) -> None:
        """Drops every saved entry with these tokens, as what is read from disk is a copy."""
        for entry in [e for e in self.entries if e.tokens is source.tokens and e.sequence is None]:
            self.entries.remove(entry)
        if self.disk:
            for path in [p for p, e in self.disk.entries.items() if e.tokens is source.tokens]:
                self.disk.delete(path)

    def _fits(self) -> bool:
        return len(self.entries) <= _MOST_ENTRIES and not self._over_budget()

    def _over_budget(self) -> bool:
        return self.ram_used > self.ram_budget

    def worth_writing(self) -> list[Entry]:
        """The latest chat first, since an exit may be cut short."""
        return [entry for entry in self.entries[::-1] if entry.belongs_on_disk]


def _replaces(entry: Entry, older: Entry) -> bool:
    shared = shared_prefix_length(entry.tokens, older.tokens)
    contains = shared == len(older.tokens) and entry.checkpoints.keys() >= older.checkpoints.keys()
    return (contains or older.gives_way_to(entry.tokens)) and entry.exact >= min(
        older.exact, shared
    )
