"""The probe's cases. Each changes a made-up chat, and asks what only the new text can tell."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tapster.native.events import ChangeKind

# The cases need this much context.
LEAST_CONTEXT = 1024
# In tokens. What a case turns on lies beyond any seam, and the question beyond a checkpoint.
_NEAR, _FAR, _LAST = 80, 250, 40
_NAMES = ("Corwin", "Ysolde", "Pell", "Hanne", "Wystan", "Edda")
_THINGS = ("a brass key", "two baskets", "the salt", "a torn map", "nine apples", "an old drum")
_PLACES = ("mill", "harbour", "chapel", "orchard", "north gate", "ferry", "smithy")
_RECORD = "Record: the parcel for Mara is in the {} locker.\n"
_FLAG = "Today the flag over the inn is {}.\n"
_SCARF = "Odile dyed her scarf in the same colour as the flag over the inn.\n"
_CARD = "You are {0}. {0} is sure that the gold is hidden in the {1}, and has told nobody.\n"
_NOTE = "Note: the watchword for tonight is lantern.\n"


@dataclass(frozen=True)
class Turns:
    """How the model's template frames two messages of the user, and the start of its reply."""

    opening: str = ""
    between: str = "\n"
    closing: str = "\n"


@dataclass(frozen=True)
class Case:
    name: str
    # A model that fails it gets no splice after these.
    kinds: tuple[ChangeKind, ...]
    # Each of {a}, {b} and the longer {far} stands for other text.
    before: str
    after: str
    question: str
    # The start of the reply, and the word that must follow.
    reply: str
    right: str

    def prompts(self, turns: Turns, count: Callable[[str], int]) -> tuple[str, str]:
        lines = _lines(self.name)
        sizes = {"a": _NEAR, "b": _NEAR, "far": _FAR, "last": _LAST}
        texts = {name: _passage(lines, size, count) for name, size in sizes.items()}
        before, after = (
            f"{turns.opening}{text.format(**texts).strip()}{turns.between}{texts['last']}"
            for text in (self.before, self.after)
        )
        return before.strip(), f"{after}{self.question}{turns.closing}{self.reply}"


_PARCEL = ("Which locker is the parcel for Mara in?", "The parcel for Mara is in the")
CASES = (
    Case(
        "one of two like records leaves",
        ("left",),
        _RECORD.format("red") + "{a}" + _RECORD.format("green") + "{far}",
        "{a}" + _RECORD.format("green") + "{far}",
        *_PARCEL,
        "green",
    ),
    Case(
        "another speaker's card comes",
        ("swapped",),
        _CARD.format("Bram", "cellar") + "{a}Someone asked where the gold is hidden.\n{far}",
        _CARD.format("Tilda", "attic") + "{a}Someone asked where the gold is hidden.\n{far}",
        "Where is the gold hidden?",
        "I am sure that the gold is hidden in the",
        "attic",
    ),
    Case(
        "a fact changes, 250 tokens ahead of what follows from it",
        ("macro", "summary"),
        _FLAG.format("yellow") + "{far}" + _SCARF + "{a}",
        _FLAG.format("purple") + "{far}" + _SCARF + "{a}",
        "What colour is Odile's scarf?",
        "Like the flag over the inn, Odile's scarf is",
        "purple",
    ),
    Case(
        "lore enters, and is asked about",
        ("entered", "returned"),
        "{far}{a}",
        _FLAG.format("orange") + "{far}{a}",
        "What colour is the flag over the inn today?",
        "Today the flag over the inn is",
        "orange",
    ),
    Case(
        "old text drops out",
        ("dropped",),
        "{b}" + _RECORD.format("black") + "{a}" + _RECORD.format("white") + "{far}",
        "{a}" + _RECORD.format("white") + "{far}",
        *_PARCEL,
        "white",
    ),
    Case(
        "a note moves",
        ("moved",),
        _NOTE + "{far}{a}",
        "{far}{a}",
        _NOTE + "What is the watchword for tonight?",
        "The watchword for tonight is",
        "lantern",
    ),
)


def _lines(seed: str) -> Iterator[str]:
    chance = random.Random(seed)
    while True:
        name, thing = chance.choice(_NAMES), chance.choice(_THINGS)
        start, end = chance.sample(_PLACES, 2)
        yield f"On day {chance.randrange(90)}, {name} took {thing} from the {start} to the {end}.\n"


def _passage(lines: Iterator[str], least: int, count: Callable[[str], int]) -> str:
    text = ""
    while count(text) < least:
        text += next(lines)
    return text
