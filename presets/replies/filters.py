"""Filters on a reply's text. A whole reply is the filtered stream joined, so the two agree."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from tapster.native.events import Part, Text, Token, ToolCallPiece
from tapster.native.request import Thinking
from tapster.native.sampling.splitter import ReasoningSplitter, Span

_SENTENCE_END = re.compile(r'.*[.?!;)\]>"”*]', re.DOTALL)
# simple-proxy-for-tavern's reply_filter: a shorter start is no sentence to fall back on.
_SHORTEST_KEPT = 7


class ReplyFilter(Protocol):
    def feed(self, part: Text) -> Sequence[Part]: ...

    def flush(self) -> Sequence[Part]: ...


class FilterChain:
    def __init__(self, filters: Sequence[ReplyFilter]) -> None:
        self._filters = filters

    def run(self, parts: list[Part], *, last: bool) -> list[Part]:
        for reply_filter in self._filters:
            fed = (reply_filter.feed(part) if isinstance(part, Text) else [part] for part in parts)
            parts = [made for outcome in fed for made in outcome]
            parts += reply_filter.flush() if last else []
        return [
            part for part in parts if isinstance(part, ToolCallPiece) or part.text or part.tokens
        ]


class Reasoning:
    """Tells a reply's reasoning from its answer, and takes the markers out."""

    def __init__(self, thinking: Thinking, *, keep: bool) -> None:
        self._splitter, self._keep = ReasoningSplitter(thinking), keep

    def feed(self, part: Text) -> list[Text]:
        if part.is_reasoning:
            return [part] if self._keep else []
        *earlier, last = self._as_parts(self._splitter.feed(part.text)) or [Text("", ())]
        return [*earlier, replace(last, tokens=part.tokens)]

    def flush(self) -> list[Text]:
        return self._as_parts(self._splitter.flush())

    def _as_parts(self, spans: list[Span]) -> list[Text]:
        kept = ("answer", "reasoning") if self._keep else ("answer",)
        return [Text(text, (), kind == "reasoning") for kind, text in spans if kind in kept]


class WholeSentences:
    """Holds each sentence until it ends, since sent text cannot be recalled."""

    def __init__(self) -> None:
        self._held = ""
        self._tokens: list[Token] = []
        self._sent = 0

    def feed(self, part: Text) -> list[Text]:
        if part.is_reasoning:
            return [part]
        self._held += part.text
        self._tokens += part.tokens
        ended = _SENTENCE_END.match(self._held)
        if not ended or self._sent + ended.end() < _SHORTEST_KEPT:
            return []
        return self._release(ended.end())

    def flush(self) -> list[Text]:
        is_unfinished = re.search(r"[A-Za-z0-9],?\s*\Z", self._held)
        return [] if is_unfinished and self._sent else self._release(len(self._held))

    def _release(self, count: int) -> list[Text]:
        part = Text(self._held[:count], tuple(self._tokens))
        self._held, self._tokens, self._sent = self._held[count:], [], self._sent + count
        return [part]


class Letters:
    def feed(self, part: Text) -> list[Text]:
        return [
            replace(part, text=part.text[:1]),
            *(replace(part, text=c, tokens=()) for c in part.text[1:]),
        ]

    def flush(self) -> list[Text]:
        return []
