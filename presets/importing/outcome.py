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

    @property
    def report(self) -> str:
        idle = [f"No effect here: {', '.join(self.no_effect)}."] if self.no_effect else []
        return " ".join([f"It is {self.what}.", *self.notes, *idle])


class AlreadyStored(ValueError):
    pass


class IsAChat(BadFile):
    """Chats are not stored with the presets."""
