"""Reads a prompt's tokens as messages and lines, in any prompt format."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from tapster.native.arrays import Tokens
from tapster.native.cache.changes.words import key_of, label_of, letters
from tapster.native.messages import REASONING, MessageCutter

# An `opening` stands above the chat in a format that has no system role, and is usually the card.
# `other` is the model, a tool, or anyone in a format that has only names.
Role = Literal["system", "example", "summary", "reasoning", "opening", "user", "other"]

_TAG = (
    r"<[|｜][^<>\n]{1,30}>|<\w{1,30}\|>|<(?:start|end)_of_turn>|</?s>|<bos>"
    r"|\[(?:/?INST|/?SYSTEM_PROMPT|gMASK)\]|<sop>"
)
_ROLE_WORD = r"(?<=>)(?:system|developer|user|assistant|model|tool|analysis|final)(?=[\n<])"
_HEADER = re.compile(rf"(?:\s|{_TAG}|{_ROLE_WORD}|###[^\n:]{{0,60}}:)*")
_CLOSING = re.compile(rf"(?:{_TAG})\s*\Z")
_ROLES: tuple[tuple[Role, re.Pattern[str]], ...] = (
    ("reasoning", re.compile(r">analysis<")),
    ("system", re.compile(r"(?i)system|developer|### Input")),
    ("user", re.compile(r"(?i)user|\[INST\]|### Instruction")),
)
_LINE = re.compile(r"\S(?:[^\n]*\S)?")
_SENTENCE = re.compile(r"\S(?:[^\n.!?。]*[.!?。]+[\"”*]*|[^\n]*)")
_SUMMARY = re.compile(r"(?i)\[? ?summary\b[^:\n]{0,40}:")
_EXAMPLES = re.compile(r"(?i)\[example chat\]|<start>")
# Two swipes seldom agree for this many letters.
_GIST_LETTERS = 48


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
        return letters(self.text[: 3 * _GIST_LETTERS])[:_GIST_LETTERS]


@dataclass(frozen=True)
class Outline:
    lines: tuple[Line, ...]
    # The token at which each message starts. The last is the one that the model writes.
    starts: tuple[int, ...]
    roles: tuple[Role, ...]
    prompt_length: int

    @property
    def last_message(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def reply(self) -> list[Line]:
        """The last message, without its reasoning."""
        last = self.last_message
        return [line for line in self.lines if line.message == last and line.role != "reasoning"]

    @cached_property
    def keys(self) -> frozenset[int]:
        return frozenset(line.key for line in self.lines)


class _Message(NamedTuple):
    role: Role
    # In characters: where its header starts, and where its text starts and stops.
    start: int
    body: int
    stop: int


class Outliner:
    def __init__(self, piece: Callable[[int], bytes], endings: Iterable[int]) -> None:
        self._piece = piece
        self._cutter = MessageCutter(piece(token).decode(errors="replace") for token in endings)

    def outline(self, tokens: Tokens, prompt_length: int | None = None) -> Outline:
        """Whatever follows `prompt_length` is one reply, even if it looks like several messages."""
        text, offsets = self._spelled(tokens)
        prompt_length = min(len(tokens), prompt_length or len(tokens))
        asked = offsets[prompt_length]
        cut = self._cutter.cut(text[:asked])
        starts = [0, *accumulate(map(len, cut[:-1]))]
        if len(cut) == 1:
            # A story has no messages, and grows and loses its start by sentences.
            starts = [0, *[found.start() for found in _SENTENCE.finditer(text, 0, asked)][1:]]
        messages = _messages(text, starts, is_story=len(cut) == 1)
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
            tuple(np.searchsorted(offsets, starts).tolist()),
            tuple(message.role for message in messages),
            prompt_length,
        )

    def _spelled(self, tokens: Tokens) -> tuple[str, list[int]]:
        """The text, and the character at which each token starts, followed by the text's length."""
        # A picture's tokens are made from its content, so another picture reads as other words.
        pieces = [self._piece(t) if t >= 0 else b"%x " % -t for t in tokens.tolist()]
        text = b"".join(pieces).decode(errors="surrogateescape")
        raw = np.frombuffer(text.encode(errors="replace"), np.uint8)
        characters = np.concatenate([[0], np.cumsum(raw & 0xC0 != 0x80)])
        return text, characters[[0, *accumulate(map(len, pieces))]].tolist()


def _messages(text: str, starts: Sequence[int], *, is_story: bool) -> list[_Message]:
    messages = []
    for start, stop in zip(starts, [*starts[1:], len(text)], strict=True):
        header = _HEADER.match(text, start, stop)
        assert header
        closing = _CLOSING.search(text, max(header.end(), stop - 64), stop)
        role: Role = next((role for role, sign in _ROLES if sign.search(header[0])), "other")
        if not header[0].strip() and text.startswith("[", header.end()) and not is_story:
            role = "system"
        messages.append(_Message(role, start, header.end(), closing.start() if closing else stop))
    opening = 0 if is_story else _opening_length(text, messages)
    return [
        message._replace(role="opening") if n < opening and message.role != "system" else message
        for n, message in enumerate(messages)
    ]


def _opening_length(text: str, messages: Sequence[_Message]) -> int:
    """With no markup, a card's "Scenario:" looks like a message, but is no speaker's name."""
    if any(text[message.start : message.body].strip() for message in messages[:2]):
        return 1
    labels = [label_of(text[message.body : message.stop]) for message in messages]
    uses = Counter(filter(None, labels))
    return max(1, next((n for n, label in enumerate(labels) if uses[label] > 1), 1))


def _lines(text: str, messages: Sequence[_Message]) -> Iterator[tuple[Role, int, int, int]]:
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
