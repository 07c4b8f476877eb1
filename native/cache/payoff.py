"""Counts how often each kind of idle work was done, and how often a request gained by it."""

from collections import Counter
from typing import Literal

IdleKind = Literal["saving", "healing", "guessing", "swiping"]
_LABELS: dict[IdleKind, str] = {
    "saving": "Chats saved ahead",
    "healing": "Chats healed",
    "guessing": "Next prompts guessed",
    "swiping": "Swipes written ahead",
}


class Payoff:
    def __init__(self) -> None:
        self.done: Counter[IdleKind] = Counter()
        self.used: Counter[IdleKind] = Counter()

    def note(self, kind: IdleKind, marks: set[IdleKind]) -> None:
        """`marks` go with whatever the work was done for. It counts once until they are used."""
        self.done[kind] += kind not in marks
        marks.add(kind)

    def credit(self, marks: set[IdleKind]) -> None:
        self.used.update(marks)
        marks.clear()

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        return tuple(
            (label, f"{self.used[kind]} used of {self.done[kind]}")
            for kind, label in _LABELS.items()
        )
