"""Turns token pieces into text that is safe to send: whole characters and no part of a stop."""

import codecs
from collections.abc import Iterable
from itertools import compress, takewhile

from tapster.native.request import Thinking
from tapster.native.sampling.phrases import Phrases
from tapster.native.sampling.splitter import ReasoningSplitter


class TextStream:
    def __init__(
        self, stops: Iterable[str], *, keep_stop: bool = False, thinking: Thinking | None = None
    ) -> None:
        self._stops = Phrases(stops)
        self._keep_stop = keep_stop
        self._splitter = ReasoningSplitter(thinking) if thinking else None
        self._shields_reasoning = bool(thinking and thinking.is_shielded)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._visible: list[bool] = []
        # Both count hidden characters too.
        self.fed = 0
        self.released = 0
        self.stop: str | None = None

    @property
    def is_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.phase == "reasoning"

    @property
    def can_be_interrupted(self) -> bool:
        """False in the middle of a character or of a marker."""
        return not (self._decoder.getstate()[0] or (self._splitter and self._splitter.held))

    def is_shielded(self, piece: bytes = b"") -> bool:
        """Whether stops and bans do not hold yet, even after this piece."""
        if not (self._splitter and self._shields_reasoning):
            return False
        return not self._splitter.would_answer(piece.decode(errors="replace"))

    def feed(self, piece: bytes, *, visible: bool = True) -> str:
        """A hidden piece can complete a stop string, but is never returned."""
        text = self._decoder.decode(piece)
        self._held += text
        self._visible += [visible] * len(text)
        self.fed += len(text)
        before_answer = self._release(self._shielded_length(text))
        return before_answer if self.is_shielded() else before_answer + self._up_to_stop()

    def _shielded_length(self, text: str) -> int:
        if self._splitter is None or self._splitter.phase == "answer":
            return 0
        spans = takewhile(lambda span: span.kind != "answer", self._splitter.feed(text))
        return sum(len(span.text) for span in spans) if self._shields_reasoning else 0

    def _up_to_stop(self) -> str:
        if found := self._stops.first_in(self._held):
            end, start = found
            self.stop = self._held[start:end]
            return self._release(end if self._keep_stop else start)
        # Sent text cannot be recalled, and "\nUs" may yet become "\nUser:".
        return self._release(self._stops.possible_start(self._held))

    def flush(self) -> str:
        """What was held back in vain. Half a character is dropped."""
        if self.stop:
            return ""
        never_opened = self._splitter and self._splitter.phase == "start"
        text = self._up_to_stop() if never_opened else ""
        return text if self.stop else text + self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held, self._visible = self._held[count:], self._visible[count:]
        self.released += count
        return text
