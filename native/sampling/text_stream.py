"""Turns token pieces into text that is safe to send: whole characters and no part of a stop."""

import codecs
from collections.abc import Iterable
from itertools import compress

from tapster.native.sampling.phrases import Phrases


class TextStream:
    def __init__(self, stops: Iterable[str], *, keep_stop: bool = False) -> None:
        self._stops = Phrases(stops)
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._visible: list[bool] = []
        # Both count hidden characters too.
        self.fed = 0
        self.released = 0
        self.stop: str | None = None

    def feed(self, piece: bytes, *, visible: bool = True) -> str:
        """A hidden piece can complete a stop string, but is never returned."""
        text = self._decoder.decode(piece)
        self._held += text
        self._visible += [visible] * len(text)
        self.fed += len(text)
        if found := self._stops.first_in(self._held):
            end, start = found
            self.stop = self._held[start:end]
            return self._release(end if self._keep_stop else start)
        # Sent text cannot be recalled, and "\nUs" may yet become "\nUser:".
        return self._release(self._stops.possible_start(self._held))

    def flush(self) -> str:
        """What was held back in vain. Half a character is dropped."""
        return "" if self.stop else self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held, self._visible = self._held[count:], self._visible[count:]
        self.released += count
        return text
