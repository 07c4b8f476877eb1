"""What is stored of a chat."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from tapster.native.chat import Role
from tapster.native.events import Change, Done
from tapster.proxy.serving.change_words import in_words

# all: every member answers, in turn. one: only the next does.
TurnOrder = Literal["all", "one"]


class Figures(BaseModel):
    """What a reply cost. Stored as JSON, so a new field needs a default."""

    first_token_seconds: float | None = None
    tokens_per_second: float | None = None
    prompt_tokens: int = 0
    reply_tokens: int = 0
    exact_tokens: int = 0
    moved_tokens: int = 0
    evaluated_tokens: int = 0
    moved_spans: tuple[tuple[int, int], ...] = ()
    cut_tokens: int = 0
    no_splice_reason: str | None = None
    changes: tuple[Change, ...] = ()
    finish: str = ""

    @classmethod
    def of(cls, done: Done, first_token_seconds: float | None) -> "Figures":
        pace = done.usage.seconds_per_reply_token
        return cls(
            **{name: value for name, value in vars(done.usage).items() if name in cls.model_fields},
            first_token_seconds=first_token_seconds,
            tokens_per_second=1 / pace if pace else None,
            cut_tokens=done.cut_tokens,
            finish=done.finish,
        )

    @property
    def what_changed(self) -> str:
        return in_words(self.changes, self.evaluated_tokens) if self.changes else ""

    @property
    def moved(self) -> tuple[tuple[int, int], ...]:
        """A remote server says how many tokens moved, but not where."""
        return self.moved_spans or ((self.exact_tokens, self.exact_tokens + self.moved_tokens),)


@dataclass(frozen=True)
class Swipe:
    text: str
    reasoning: str = ""
    figures: Figures | None = None
    # The model that wrote it.
    model: str = ""
    # The chat's variables once it had been written. None where that is not known.
    variables: dict[str, str] | None = None


@dataclass(frozen=True)
class Line:
    """A message, with every version of it."""

    role: Role
    swipes: tuple[Swipe, ...]
    chosen: int = 0
    # The name under which it was written, and the id of the character who said it.
    speaker: str = ""
    character: str = ""
    # Shown, but not sent to the model.
    is_hidden: bool = False
    sent: float = 0
    # Made by the browser that sent it, which can so tell that it has arrived.
    receipt: str = ""
    # An imported message's other fields, which an export gives back.
    imported: dict[str, Any] = field(default_factory=dict)
    picture_ids: tuple[int, ...] = ()
    # The pictures themselves, as JPEG files. They are read only where they are needed.
    pictures: tuple[bytes, ...] = ()
    id: int = 0
    position: int = 0

    @property
    def swipe(self) -> Swipe:
        return self.swipes[self.chosen]


@dataclass(frozen=True)
class Member:
    character: str
    # Stands in once the character has been deleted.
    name: str
    is_muted: bool = False


@dataclass(frozen=True)
class Chat:
    # The id of who answers, outside a group. Empty for nobody.
    character: str = ""
    title: str = ""
    model: str = ""
    note: str = ""
    note_depth: int = 4
    imported: dict[str, Any] = field(default_factory=dict)
    # Stands in once the character has been deleted.
    character_name: str = ""
    # A chat with members is a group. They speak in this order.
    members: tuple[Member, ...] = ()
    turn_order: TurnOrder = "all"
    is_story: bool = False
    # Empty for the usual one.
    persona: str = ""
    # With no character: the system prompt, or a story's memory.
    system: str = ""
    # Samplers and the thinking budget, as they were typed.
    settings: dict[str, str] = field(default_factory=dict)
    # The names of files that this chat uses beside its characters' own.
    sampler: str = ""
    lorebooks: tuple[str, ...] = ()
    # What macros have set.
    variables: dict[str, str] = field(default_factory=dict)
    # The chat from which it branched.
    parent: str = ""
    # The user's name in the greetings, for as long as those are all that the chat holds.
    greeted: str = ""
    # A digest of the file that it was imported from.
    origin: str = ""
    id: str = ""
    # Grows with every change, so that a page can tell that it has missed one.
    updated: float = 0

    @property
    def cache_owner(self) -> str:
        """A chat shares its cache with no other, so that all of it can go when the chat does."""
        return f"chat/{self.id}"

    def features(self, character: str) -> bool:
        if self.members:
            return any(member.character == character for member in self.members)
        return self.character == character


@dataclass(frozen=True)
class Persona:
    name: str = ""
    description: str = ""
    is_usual: bool = False
    id: str = ""
    # As WebP.
    picture: bytes = field(default=b"", repr=False)
