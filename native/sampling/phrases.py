"""Finds phrases in text that arrives piece by piece."""

from bisect import bisect_left
from collections.abc import Iterable


class Phrases:
    def __init__(self, phrases: Iterable[str]) -> None:
        self._sorted = sorted(set(phrases))

    def first_in(self, text: str) -> tuple[int, int] | None:
        """The end and start of the phrase that ends first, so splits in the text do not matter."""
        found = [phrase for phrase in self._sorted if phrase in text]
        return min(((text.index(p) + len(p), text.index(p)) for p in found), default=None)

    def possible_start(self, text: str) -> int:
        """Where the longest ending that a phrase begins with starts, or the text's length."""
        for start in range(len(text)):
            ending = text[start:]
            index = bisect_left(self._sorted, ending)
            if index < len(self._sorted) and self._sorted[index].startswith(ending):
                return start
        return len(text)
