"""Recognises a chat by its latest lines, which outlast changes to its top and its oldest turns."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

Place = TypeVar("Place")

_CHATS_KEPT = 256
_ENDINGS_KEPT = 4
# Shorter lines are markup, or are said in many chats.
_SHORTEST_LINE = 24
_LATEST_LINES = 8
_COMPARED = 32
# Only so much of a prompt's end is looked at.
_CHARACTERS = 16_000


def marks_of(text: str) -> list[int]:
    lines = (line.strip() for line in text[-_CHARACTERS:].split("\n"))
    return [hash(line) for line in lines if len(line) >= _SHORTEST_LINE]


@dataclass(frozen=True, eq=False)
class _Chat(Generic[Place]):
    # The latest lines of its last few requests, since a user may delete back to one of them.
    endings: tuple[frozenset[int], ...]
    lines: tuple[int, ...]
    place: Place


class Affinity(Generic[Place]):
    def __init__(self) -> None:
        self._chats: deque[_Chat[Place]] = deque(maxlen=_CHATS_KEPT)

    def _find(self, marks: list[int]) -> _Chat[Place] | None:
        """Sharing only a card makes no two chats the same, once either has had a few turns."""
        present = set(marks)
        alike = (
            chat
            for chat in self._chats
            if any(2 * len(ending & present) >= len(ending) for ending in chat.endings)
        )
        # Of equals the newest wins, so a chat that had to move stays where it went.
        return max(
            islice(alike, _COMPARED),
            key=lambda chat: len(present.intersection(chat.lines)),
            default=None,
        )

    def place_of(self, marks: list[int]) -> Place | None:
        chat = self._find(marks)
        return chat.place if chat else None

    def remember(self, marks: list[int], place: Place) -> None:
        if not marks:
            return
        earlier = self._find(marks)
        if earlier and earlier.lines[-1] in marks:
            self._chats.remove(earlier)
        endings = (frozenset(marks[-_LATEST_LINES:]), *(earlier.endings if earlier else ()))
        self._chats.appendleft(_Chat(endings[:_ENDINGS_KEPT], tuple(marks), place))
