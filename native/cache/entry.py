"""One version of one chat, and where its cells are."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tapster.native.adapters import Adapters
from tapster.native.arrays import Tokens, shared_prefix_length
from tapster.native.cache.blocks import Block, Extent, gaps
from tapster.native.cache.planning.changes.lineage import Lineage
from tapster.native.cache.planning.changes.review import Version
from tapster.native.cache.planning.matching import Hashes, WindowIndex, anchors_of
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.fidelity.drift import SplicedReply
from tapster.native.libllama.context import Slice
from tapster.native.picture_tokens import cells_of


@dataclass(eq=False)
class Entry:
    owner: str
    tokens: Tokens
    # This many leading tokens hold what a cold evaluation would give.
    exact: int = 0
    adapters: Adapters = ()
    # Set while the cells are in the pool.
    sequence: int | None = None
    extents: list[Extent] = field(default_factory=list)
    # State that cannot be cut back, by the length at which it was taken.
    checkpoints: dict[int, Block] = field(default_factory=dict)
    # The cells of a sliding window, where they are kept apart from the others.
    window: list[Extent] = field(default_factory=list)
    # Where this chat has changed before, and so is likely to change again.
    edges: set[int] = field(default_factory=set)
    # Set while it heals in a pool that then holds only this many of its cells.
    healed_cells: int | None = None
    # What `exact` was before any healing.
    first_moved: int = 0
    spliced_reply: SplicedReply | None = None
    # A newer entry holds most of this one, so it is the first to go.
    superseded: bool = False
    written_to_disk: bool = False
    # Where it was last written. It may have healed since.
    file: Path | None = None
    # Nobody has asked for it yet, so it replaces no chat and is not written to disk.
    is_provisional: bool = False
    # What follows this many tokens is the reply.
    prompt_length: int | None = None
    lineage: Lineage = field(default_factory=Lineage)
    # Read from the tokens, once they are final and a plan needs it.
    version: Version | None = None
    may_be_written: bool = True
    # It holds text that its owner has taken back, and stays only for the sake of its exact prefix.
    is_retracted: bool = False
    # In nanoseconds since the epoch.
    last_used: int = field(default_factory=time.time_ns)

    @cached_property
    def anchors(self) -> Hashes:
        """Read only once the tokens are final."""
        return anchors_of(self.tokens)

    def is_like(self, owner: str, adapters: Adapters) -> bool:
        """Whether such a request may use its cells."""
        return self.owner == owner and self.adapters == adapters

    def is_version_of(self, later: WindowIndex) -> bool:
        """Whether the two are the same chat."""
        return later.share_found(self.anchors) >= TUNING.same_chat_share

    def gives_way_to(self, tokens: Tokens) -> bool:
        """Whether it is a provisional prompt, with too little of its own to keep beside these."""
        is_prompt = len(self.tokens) <= (self.prompt_length or 0)
        own = len(self.tokens) - shared_prefix_length(self.tokens, tokens)
        return self.is_provisional and is_prompt and own < TUNING.shortest_run

    @property
    def is_current(self) -> bool:
        return not (self.is_provisional or self.superseded or self.is_retracted)

    @property
    def belongs_on_disk(self) -> bool:
        return self.is_current and self.may_be_written and not self.written_to_disk

    def slice(self, start: int, stop: int, *, wants_logits: bool = False) -> Slice:
        assert self.sequence is not None
        return Slice(self.sequence, start, self.tokens[start:stop], wants_logits, self.adapters)

    @property
    def cells(self) -> int:
        return cells_of(self.tokens)

    @property
    def blocks(self) -> set[Block]:
        return {
            *(extent.block for extent in (*self.extents, *self.window)),
            *self.checkpoints.values(),
        }

    @property
    def unsaved(self) -> list[tuple[int, int]]:
        return list(gaps(self.extents, 0, len(self.tokens)))
