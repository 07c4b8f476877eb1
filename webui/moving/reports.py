"""What became of each thing that was imported."""

from collections import Counter
from dataclasses import dataclass, field

from tapster.presets.importing.outcome import counted

_WORDS = {
    "characters": "character",
    "chats": "chat",
    "personas": "persona",
    "lorebooks": "lorebook",
    "samplers": "sampler preset",
    "formats": "format",
    "files": "other file",
}


@dataclass
class Report:
    file_name: str
    text: str
    failed: bool = False
    # What can be done about a clash: "keep_both" and "replace".
    choices: tuple[str, ...] = ()
    # The id of what it is about.
    character: str = ""
    chat: str = ""
    undo: list[str] = field(default_factory=list)
    # The places in the data folder that were written.
    places: list[str] = field(default_factory=list)
    # Of an archive or a folder: what was left out, or has no effect.
    details: list[str] = field(default_factory=list)


@dataclass
class Tally:
    stored: Counter[str] = field(default_factory=Counter)
    present: int = 0
    details: list[str] = field(default_factory=list)

    def summary(self, what: str) -> str:
        counts = [counted(self.stored[kind], _WORDS[kind]) for kind in _WORDS if self.stored[kind]]
        text = f"It is {what}. " + (
            f"Stored: {', '.join(counts)}." if counts else "Nothing is new."
        )
        return text + (f" Here already: {counted(self.present, 'item')}." if self.present else "")
