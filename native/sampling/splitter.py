"""Tells a reply's reasoning from its answer, however the text is cut into pieces."""

from copy import copy
from typing import Literal, NamedTuple

from tapster.native.request import Thinking
from tapster.native.sampling.phrases import Phrases

# "start" lasts while the reply may yet open its reasoning. "gap" follows a marker.
Phase = Literal["start", "reasoning", "gap", "answer"]
SpanKind = Literal["reasoning", "markup", "answer"]


class Span(NamedTuple):
    kind: SpanKind
    text: str


class ReasoningSplitter:
    def __init__(self, thinking: Thinking) -> None:
        self._opens, self._leading = thinking.opens, (*thinking.opens, *thinking.markup)
        self._closes, self._markup = Phrases(thinking.closes), Phrases(thinking.markup)
        self.phase: Phase = "reasoning" if thinking.is_open else "start"
        # Text that may be the start of a marker.
        self.held = ""
        self._has_just_opened = False

    def feed(self, text: str) -> list[Span]:
        self.held += text
        spans: list[Span] = []
        while self.held and (step := self._step()):
            spans += step
        return [span for span in spans if span.text]

    def flush(self) -> list[Span]:
        if self.phase == "start":
            self.phase = "answer"
        if self.phase == "gap":
            # Only spaces, or the start of a marker, can be waiting here.
            return [self._take("markup", len(self.held))]
        return [self._take(self.phase, len(self.held))]

    def would_answer(self, text: str) -> bool:
        """Whether the answer has begun once this text has been fed."""
        if self.phase == "answer":
            return True
        trial = copy(self)
        trial.feed(text)
        return trial.phase == "answer"

    def _take(self, kind: SpanKind, count: int) -> Span:
        text, self.held = self.held[:count], self.held[count:]
        return Span(kind, text)

    def _step(self) -> list[Span]:
        """Empty if more text must come first."""
        if self.phase == "answer":
            return self._up_to(self._markup, "answer")
        spaces = len(self.held) - len(self.held.lstrip())
        if self.phase != "reasoning":
            return self._before_answer(spaces)
        if self._has_just_opened:
            self._has_just_opened = spaces == len(self.held)
            return [self._take("markup", spaces)]
        spans = self._up_to(self._closes, "reasoning")
        if spans and spans[-1].kind == "markup":
            self.phase = "gap"
        return spans

    def _up_to(self, markers: Phrases, kind: SpanKind) -> list[Span]:
        if found := markers.first_in(self.held):
            end, start = found
            return [self._take(kind, start), self._take("markup", end - start)]
        safe = markers.possible_start(self.held)
        return [self._take(kind, safe)] if safe else []

    def _before_answer(self, spaces: int) -> list[Span]:
        text = self.held[spaces:]
        marker = next(filter(text.startswith, self._leading), "")
        if not marker and any(leading.startswith(text) for leading in self._leading):
            return []
        if marker:
            self._has_just_opened = marker in self._opens
            self.phase = "reasoning" if self._has_just_opened else "gap"
            return [self._take("markup", spaces + len(marker))]
        # With no marker before them, the spaces are the answer's own.
        markup = self._take("markup", spaces if self.phase == "gap" else 0)
        self.phase = "answer"
        return [markup]
