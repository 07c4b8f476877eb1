"""The two sides of a comparison, and what it finds."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tapster.native.cache.planning.changes.outline import Line, Outline
from tapster.native.events import EDITS, ChangeKind
from tapster.native.message_roles import label_of

# Fewer shared phrases than this make another line, and not the same one with other words.
ALIKE = 1 / 3
# With no names in the cue, SillyTavern ends a group's prompt by saying whose turn it is.
NUDGE = "[Write the next reply"
# Shorter lines, such as "Go on.", may stand anywhere and in any chat.
LEAST_TELLING_TOKENS = 6


class Side:
    """One version of a chat, parted into the conversation and the frame that is put around it."""

    def __init__(self, outline: Outline, framing: Container[int]) -> None:
        """`framing` has the keys of lines that are known to belong to the frame."""
        self.outline, self.talk, self.frame = outline, list[Line](), list[Line]()
        for line in outline.lines:
            is_telling = line.role == "opening" or line.size >= LEAST_TELLING_TOKENS
            is_framing = is_telling and line.key in framing
            is_talk = line.role in ("opening", "user", "other") and not is_framing
            (self.talk if is_talk else self.frame).append(line)
        self.speaker = label_of(outline.reply[0].text) if outline.reply else ""


class Finding(NamedTuple):
    kind: ChangeKind
    tokens: int
    # The stored version's cells from here on have seen the change's old side.
    origin: int


@dataclass
class Findings:
    found: list[Finding] = field(default_factory=list)
    # The stored version's lines that the prompt lacks.
    taken_back: list[Line] = field(default_factory=list)
    gone: list[Line] = field(default_factory=list)
    # Those of `gone` that may come again.
    away: list[Line] = field(default_factory=list)
    # The prompt's lines that stand among the messages, and have proved to be lore.
    inserted: list[Line] = field(default_factory=list)
    # Those that pass for the user's new message.
    typed: list[Line] = field(default_factory=list)
    macros: set[int] = field(default_factory=set)
    drops: set[int] = field(default_factory=set)
    # Where a reply starts that the prompt has not kept.
    unjudged_from: int | None = None
    # Whether the prompt has a new message, and so is no swipe.
    has_moved_on: bool = False

    def note(self, kind: ChangeKind, lines: Iterable[Line], origin: int) -> None:
        self.found.append(Finding(kind, sum(line.size for line in lines), origin))

    def note_leaving(self, kind: ChangeKind, line: Line) -> None:
        # A card or a summary is measured by the text that takes its place.
        self.note(kind, [] if kind in ("swapped", "summary") else [line], line.start)
        (self.taken_back if kind in EDITS else self.gone).append(line)

    @property
    def has_edit(self) -> bool:
        return any(finding.kind in EDITS for finding in self.found)
