"""What a backend reports while it answers. A reply ends with one `Done`, or with an error."""

from dataclasses import dataclass
from typing import Literal, Protocol

from tapster.native.errors import TapsterError

Finish = Literal["eos", "stop", "length", "cancelled", "calls"]
# How a prompt differs from its chat's last version. A frontend makes all but the last three.
ChangeKind = Literal[
    "dropped", "returned", "entered", "left", "moved", "summary", "swapped", "macro", "tidied",
    "edited", "deleted", "reworded",
]  # fmt: skip
EDITS: tuple[ChangeKind, ...] = ("edited", "deleted", "reworded")


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    # The size of the text that came, or else of that which went.
    tokens: int


@dataclass(frozen=True)
class Progress:
    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(frozen=True)
class Token:
    id: int
    piece: bytes
    logprob: float | None = None
    alternatives: tuple["Token", ...] = ()


@dataclass(frozen=True)
class Text:
    text: str
    tokens: tuple[Token, ...]
    is_reasoning: bool = False


@dataclass(frozen=True)
class Scores:
    """The prompt's tokens. The first has no probability."""

    tokens: tuple[Token, ...]


@dataclass(frozen=True)
class ToolCallPiece:
    """A part of a tool call. Only a call's first piece has its id and name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    reply_tokens: int = 0
    # Each prompt token that was reached counts as exactly one of these three.
    exact_tokens: int = 0
    moved_tokens: int = 0
    evaluated_tokens: int = 0
    # Where in the prompt the moved tokens stand, as starts and stops.
    moved_spans: tuple[tuple[int, int], ...] = ()
    no_splice_reason: str | None = None
    changes: tuple[Change, ...] = ()
    queue_seconds: float = 0
    # From leaving the queue to the first token; `cache_seconds` is a part of it.
    prompt_seconds: float = 0
    cache_seconds: float = 0
    reply_seconds: float = 0
    # What the cached tokens would have taken at this machine's measured speed, less their copying.
    saved_seconds: float = 0

    @property
    def cached_tokens(self) -> int:
        return self.exact_tokens + self.moved_tokens

    @property
    def seconds_per_reply_token(self) -> float:
        # The first token comes out of the prompt's last step.
        return self.reply_seconds / (self.reply_tokens - 1) if self.reply_tokens > 1 else 0


@dataclass(frozen=True)
class Done:
    finish: Finish
    usage: Usage
    seed: int
    stop_string: str = ""
    # Tokens of old history that were cut to make the prompt fit.
    cut_tokens: int = 0


Part = Text | ToolCallPiece
Event = Progress | Scores | Part | Done


class EventSink(Protocol):
    """Where the engine puts one reply's events."""

    def append(self, event: Event | TapsterError, /) -> None: ...
