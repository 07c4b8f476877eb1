"""What the proxy needs from anything that runs a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tapster.native.events import Event
from tapster.native.request import Request


@dataclass(frozen=True)
class ModelInfo:
    name: str
    context: int
    parallel: int
    chat_template: str | None
    bos: str
    eos: str
    control_spellings: tuple[str, ...]


class Generation(Protocol):
    async def prompt_text(self) -> str:
        """The prompt as the model sees it, after any cut."""

    async def next_event(self) -> Event:
        """Raises `TapsterError` if the reply failed. Losing the wait loses no event."""

    def cancel(self) -> None:
        """Stop early. The events still end with `Done`."""


class Backend(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    async def start(self, request: Request) -> Generation:
        """Queue a request that holds a prompt, or raise `RequestError`."""

    async def tokenize(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        """With `add_bos`, the tokens are those that a prompt of this text evaluates."""

    async def detokenize(self, tokens: Sequence[int]) -> str: ...

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]: ...
