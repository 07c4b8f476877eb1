"""A running request's hold on the pool: the tokens it must reach, and how far it is."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tapster.native.adapters import Adapters
from tapster.native.arrays import Tokens
from tapster.native.cache.blocks import Block, Extent
from tapster.native.cache.entry import Entry
from tapster.native.events import Change
from tapster.native.libllama.context import Slice
from tapster.native.picture_tokens import cells_of


@dataclass(frozen=True)
class StagedRun:
    """Cells that wait at their new positions until the text before them is evaluated."""

    start: int
    stop: int
    extents: list[Extent]
    # These mean what they do in `Entry`.
    window: list[Extent] = field(default_factory=list)
    checkpoints: dict[int, Block] = field(default_factory=dict)
    edges: set[int] = field(default_factory=set)


class Lease:
    def __init__(self, prompt: Tokens, owner: str, context: int, adapters: Adapters = ()) -> None:
        self._goal = np.empty(context, np.int32)
        self._goal[: len(prompt)] = prompt
        self.goal_length = self.prompt_length = len(prompt)
        self.entry = Entry(owner, self._goal[:0], adapters=adapters, prompt_length=len(prompt))
        self._extra_cells = cells_of(prompt) - len(prompt)
        self.prompt_is_read = False
        # Whether the reply may take tokens back.
        self.rewinds = False
        self.staging: int | None = None
        self.staged: deque[StagedRun] = deque()
        self.checkpoints_due: set[int] = set()
        # The entries that its staged runs come from.
        self.sources: list[Entry] = []
        self.exact_tokens = self.moved_tokens = self.evaluated_tokens = 0
        self.moved_spans: tuple[tuple[int, int], ...] = ()
        self.no_splice_reason: str | None = None
        # What evaluating a token takes, once that has been measured.
        self.token_seconds = 0.0
        # The chat's last version, and what has changed since.
        self.previous: Entry | None = None
        self.changes: tuple[Change, ...] = ()
        # The longest prefix that other requests have been given a copy of.
        self.published = 0

    @property
    def length(self) -> int:
        return len(self.entry.tokens)

    @property
    def goal_cells(self) -> int:
        return self.goal_length + self._extra_cells

    @property
    def tokens_to_evaluate(self) -> int:
        return self.goal_length - self.length - sum(run.stop - run.start for run in self.staged)

    @property
    def sequence(self) -> int:
        assert self.entry.sequence is not None
        return self.entry.sequence

    def append(self, token: int) -> None:
        self._goal[self.goal_length] = token
        self.goal_length += 1

    def grow_to(self, length: int) -> None:
        self.entry.tokens = self._goal[:length]

    @property
    def goal(self) -> Tokens:
        """The prompt, and the reply so far."""
        return self._goal[: self.goal_length]

    def next_token(self) -> Slice:
        return self._slice(self.length + 1, wants_logits=True)

    def _slice(self, stop: int, *, wants_logits: bool) -> Slice:
        tokens = self._goal[self.length : stop]
        return Slice(self.sequence, self.length, tokens, wants_logits, self.entry.adapters)

    def next_slice(self, most: int, *, last_apart: bool) -> Slice:
        """A last token in a step of its own makes a request and its repeat round alike."""
        start, end = self.length, self.goal_length
        stops = [end, start + most, *(at for at in self.checkpoints_due if at > start)]
        if last_apart and start < end - 1:
            stops.append(end - 1)
        if self.staged:
            stops.append(self.staged[0].start)
        stop = min(stops)
        return self._slice(stop, wants_logits=stop == end)
