"""What the earlier versions of a chat have shown. Lines are known by their keys, not their text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

# More than the lines that come and go while a message is still in the context.
_MOST_REMEMBERED = 1024
# A change that has come on this many turns in a row is the frontend's.
HABIT = 2

Value = TypeVar("Value")


@dataclass(frozen=True)
class Lineage:
    # Lines that are no part of the conversation, such as the card, notes and lore. Each has the
    # number of turns for which it has now stayed.
    stays: Mapping[int, int] = field(default_factory=dict)
    # Those of them that have left and come back, as lore does.
    returned: Mapping[int, None] = field(default_factory=dict)
    # Lines that have left, which moved cells may have seen. Lore has a sketch of its words.
    gone: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    # Lines that a person has edited or deleted.
    taken_back: Mapping[int, None] = field(default_factory=dict)
    # The texts of each speaker's `Edition`.
    editions: Mapping[int, int] = field(default_factory=dict)
    # For each place where words changed, how regularly they do.
    macros: Mapping[int, int] = field(default_factory=dict)
    # For each place where messages left without a plain reason, how often they did.
    drops: Mapping[int, int] = field(default_factory=dict)

    def are_macros(self, slots: Collection[int]) -> bool:
        """Of one line. Beside a macro that always changes, one may often give the same word."""
        scores = [self.macros.get(slot, 0) for slot in slots]
        return all(scores) and max(scores, default=HABIT) >= HABIT


def latest(remembered: Mapping[int, Value]) -> dict[int, Value]:
    return dict(islice(remembered.items(), max(0, len(remembered) - _MOST_REMEMBERED), None))
