"""What is stored of a chat."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from tapster.native.chat import Role
from tapster.native.events import Done


class Figures(BaseModel):
    """What a reply cost. Stored as JSON, so a new field needs a default."""

    first_token_seconds: float | None = None
    tokens_per_second: float | None = None
    prompt_tokens: int = 0
    exact_tokens: int = 0
    moved_tokens: int = 0
    evaluated_tokens: int = 0
    moved_spans: tuple[tuple[int, int], ...] = ()
    cut_tokens: int = 0
    no_splice_reason: str | None = None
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
    def moved(self) -> tuple[tuple[int, int], ...]:
        """A remote server says how many tokens moved, but not where."""
        return self.moved_spans or ((self.exact_tokens, self.exact_tokens + self.moved_tokens),)


@dataclass(frozen=True)
class Swipe:
    text: str
    reasoning: str = ""
    figures: Figures | None = None


@dataclass(frozen=True)
class Line:
    """A message, with every version of it."""

    role: Role
    swipes: tuple[Swipe, ...]
    chosen: int = 0
    # Set only where the chat has several speakers in one role.
    speaker: str = ""
    # Shown, but not sent to the model.
    is_hidden: bool = False
    sent: float = 0
    # An imported message's other fields, which an export gives back.
    imported: dict[str, Any] = field(default_factory=dict)
    id: int = 0
    position: int = 0

    @property
    def swipe(self) -> Swipe:
        return self.swipes[self.chosen]


@dataclass(frozen=True)
class Chat:
    character: str
    title: str = ""
    model: str = ""
    note: str = ""
    note_depth: int = 4
    imported: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    updated: float = 0

    @property
    def cache_owner(self) -> str:
        """A chat shares its cache with no other, so that all of it can go when the chat does."""
        return f"chat/{self.id}"
