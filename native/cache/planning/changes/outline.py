"""Reads a prompt's tokens as messages and lines, in any prompt format."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens
from tapster.native.cache.planning.changes.words import key_of, letters
from tapster.native.message_roles import MessageSpan, Role, read_messages
from tapster.native.messages import REASONING, MessageCutter

_LINE = re.compile(r"\S(?:[^\n]*\S)?")
_SUMMARY = re.compile(r"(?i)\[? ?summary\b[^:\n]{0,40}:")
_EXAMPLES = re.compile(r"(?i)\[example chat\]|<start>")
# Two swipes seldom agree for this many letters.
_GIST_LETTERS = 48
# In tokens.
_LONGEST_NAME = 12


class Line(NamedTuple):
    key: int
    text: str
    role: Role
    message: int
    # In tokens.
    start: int
    size: int

    @property
    def gist(self) -> str:
        """What stays the same when a frontend tidies the line."""
        return letters(self.text[: 2 * _GIST_LETTERS])[:_GIST_LETTERS]


@dataclass(frozen=True)
class Outline:
    lines: tuple[Line, ...]
    # The token at which each message starts. The last is the one that the model writes.
    starts: tuple[int, ...]
    prompt_length: int

    @property
    def last_message(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def reply(self) -> list[Line]:
        """The last message, without its reasoning."""
        last = self.last_message
        return [line for line in self.lines if line.message == last and line.role != "reasoning"]

    @property
    def is_continued(self) -> bool:
        """Whether the prompt already held some of the reply, and not just a speaker's name."""
        return bool(self.reply) and self.prompt_length - self.reply[0].start > _LONGEST_NAME

    @cached_property
    def keys(self) -> frozenset[int]:
        return frozenset(line.key for line in self.lines)


class _Pieces(dict[int, bytes]):
    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece

    def __missing__(self, token: int) -> bytes:
        # A picture's tokens are made from its content, so another picture reads as other words.
        return self.setdefault(token, self._piece(token)) if token >= 0 else b"%x " % -token


class Outliner:
    def __init__(self, piece: Callable[[int], bytes], endings: Iterable[int]) -> None:
        self._pieces = _Pieces(piece)
        self._cutter = MessageCutter(piece(token).decode(errors="replace") for token in endings)

    def outline(self, tokens: Tokens, prompt_length: int | None = None) -> Outline:
        """Whatever follows `prompt_length` is one reply, even if it looks like several messages."""
        text, offsets = self._spelled(tokens)
        prompt_length = min(len(tokens), prompt_length or len(tokens))
        asked = int(offsets[prompt_length])
        messages = read_messages(text, self._cutter, asked)
        spans = list(_lines(text, messages))
        edges = np.array([span[2:] for span in spans], np.intp).reshape(-1, 2)
        firsts = np.searchsorted(offsets, edges[:, 0], "right") - 1
        sizes = np.searchsorted(offsets, edges[:, 1]) - firsts
        lines = (
            Line(key_of(text[start:stop]), text[start:stop], role, message, first, size)
            for (role, message, start, stop), first, size in zip(
                spans, firsts.tolist(), sizes.tolist(), strict=True
            )
        )
        return Outline(
            tuple(lines),
            tuple(np.searchsorted(offsets, [message.start for message in messages]).tolist()),
            prompt_length,
        )

    def _spelled(self, tokens: Tokens) -> tuple[str, NDArray[np.intp]]:
        """The text, and the character at which each token starts, followed by the text's length."""
        pieces = list(map(self._pieces.__getitem__, tokens.tolist()))
        text = b"".join(pieces).decode(errors="surrogateescape")
        offsets = np.cumsum(np.fromiter(chain([0], map(len, pieces)), np.intp))
        raw = np.frombuffer(text.encode(errors="replace"), np.uint8)
        # All but the first byte of a character count for nothing.
        return text, offsets - np.flatnonzero(raw & 0xC0 == 0x80).searchsorted(offsets)


def _lines(text: str, messages: Sequence[MessageSpan]) -> Iterator[tuple[Role, int, int, int]]:
    """Each line's role, the number of its message, and where it starts and stops."""
    in_examples = False
    for number, (role, _, body, stop) in enumerate(messages):
        is_above = role in ("system", "opening")
        in_examples &= is_above
        in_summary = False
        reasoning = REASONING.match(text, body, stop) if role == "other" else None
        if reasoning:
            yield "reasoning", number, body, reasoning.end()
        for line in _LINE.finditer(text, reasoning.end() if reasoning else body, stop):
            in_examples |= is_above and bool(_EXAMPLES.fullmatch(line[0]))
            is_own_turn = role == "user" and line.start() == body and line[0][0] == "["
            opens = (is_above or is_own_turn) and bool(_SUMMARY.match(line[0]))
            own: Role = "summary" if opens or in_summary else "example" if in_examples else role
            yield own, number, line.start(), line.end()
            goes_on = opens and line[0][0] == "[" and text.find("]", line.end(), stop) >= 0
            in_summary = (in_summary or goes_on) and not line[0].endswith("]")
