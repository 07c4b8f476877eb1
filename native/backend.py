"""What the proxy needs from anything that runs a model."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tapster.native.errors import TapsterError
from tapster.native.events import Event
from tapster.native.fidelity.cases import Turns
from tapster.native.fidelity.probed import Probed
from tapster.native.memory import Fit
from tapster.native.request import CacheMode, EngineRequest

# Is told which share of a model has loaded.
ReportProgress = Callable[[float], object]


@dataclass(frozen=True)
class ModelInfo:
    name: str
    context: int
    parallel: int
    chat_template: str | None
    bos: str
    eos: str
    control_spellings: tuple[str, ...]
    # Of the tokens that end a reply.
    ending_spellings: tuple[str, ...] = ()
    # A remote server that lays a chat out itself, and writes its own tool calls.
    takes_messages: bool = False
    tokenizes: bool = True
    # For a local model, the mode of requests that name none.
    cache_mode: CacheMode | None = None
    # Whether it waits for `start_probe`.
    wants_probe: bool = False
    # The file's general.sampling values, by the rest of their keys.
    sampling: tuple[tuple[str, str], ...] = ()
    sees_pictures: bool = False
    # Each LoRA adapter's name and configured scale.
    adapters: tuple[tuple[str, float], ...] = ()
    fit: Fit | None = None


@dataclass(frozen=True)
class CachedChat:
    tokens: int
    exact: int
    place: str


@dataclass(frozen=True)
class Status:
    # Labelled facts for people to read.
    facts: tuple[tuple[str, str], ...]
    chats: tuple[CachedChat, ...] = ()
    # Of recent spliced replies from exact ones.
    drift: float | None = None
    probed: Probed = field(default_factory=Probed)
    # Why the probe will not finish, if so.
    probe_failure: str | None = None
    idle_tokens: int = 0


@dataclass(frozen=True)
class Forgetting:
    """What is to go from the cache."""

    # None is everyone.
    owner: str | None = None
    # For a chat that goes on without some of its text. Its exact cells stay in memory for a turn.
    keeps_prefix: bool = False

    def covers(self, owner: str) -> bool:
        return self.owner in (None, owner)


class Generation(Protocol):
    @property
    def prompt_text(self) -> str:
        """The prompt as the model sees it, after any cut."""

    async def next_event(self) -> Event:
        """Raises `TapsterError` if the reply failed."""

    def cancel(self) -> None:
        """Stop early. The events still end with `Done`."""


class EventQueue(asyncio.Queue[Event | TapsterError]):
    async def next_event(self) -> Event:
        event = await self.get()
        if isinstance(event, TapsterError):
            raise event
        return event


class TokenCounter(Protocol):
    """The part of a backend that building a prompt needs."""

    @property
    def info(self) -> ModelInfo: ...

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        """An estimate where the backend cannot tokenize."""

    async def splices_cuts(self, mode: CacheMode) -> bool:
        """Whether the cache now reuses a chat whose oldest messages have dropped out."""


class Backend(TokenCounter, Protocol):
    @property
    def failure(self) -> str | None:
        """Why it has stopped for good, if it has."""

    @property
    def is_outdated(self) -> bool:
        """Whether the model's file has changed since it was loaded."""

    async def start(self, request: EngineRequest) -> Generation:
        """Queue a request, or raise `RequestError`."""

    async def tokenize(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        """With `add_bos`, the tokens are those that a prompt of this text evaluates."""

    async def detokenize(self, tokens: Sequence[int]) -> str: ...

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]: ...

    async def status(self) -> Status: ...

    async def start_probe(self, turns: Turns) -> None: ...

    async def forget(self, forgetting: Forgetting) -> None: ...

    async def close(self) -> None: ...
