"""What an import did, or why it stopped."""

from dataclasses import dataclass, field
from enum import Enum, auto

from tapster.presets.files.errors import BadFile


class OnClash(Enum):
    """What to do when something else is stored under the same name."""

    REFUSE = auto()
    REPLACE = auto()
    KEEP_BOTH = auto()


@dataclass
class Imported:
    what: str
    # What was written, by the places in the data folder.
    files: dict[str, bytes] = field(default_factory=dict)
    no_effect: list[str] = field(default_factory=list)
    # Whole sentences.
    notes: list[str] = field(default_factory=list)
    # The id of the character whose card it is.
    character: str = ""
    # The ids by which what it replaced can be had back.
    undo: list[str] = field(default_factory=list)

    @property
    def report(self) -> str:
        idle = [f"No effect here: {', '.join(self.no_effect)}."] if self.no_effect else []
        return " ".join([f"It is {self.what}.", *self.notes, *idle])


@dataclass
class Companions:
    """What became of the files that arrived together, for those of them that name another."""

    # The ids here, by the id that one came with or by the name of its card's file.
    characters: dict[str, str] = field(default_factory=dict)
    personas: dict[str, str] = field(default_factory=dict)
    # The stems here, by a file's kind and its own stem.
    stems: dict[tuple[str, str], str] = field(default_factory=dict)

    def stem(self, kind: str, own: str) -> str:
        return self.stems.get((kind, own), own)


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or f'{one}s'}"


class AlreadyStored(ValueError):
    pass


class IsAChat(BadFile):
    """Chats are not stored with the presets."""


class IsPersonas(BadFile):
    """Nor are personas."""
