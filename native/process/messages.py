"""What the two processes say to each other. Each message is a pickle behind its length."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tapster.native.backend import Forgetting, ModelInfo, Status
from tapster.native.embeddings import Embedded, EmbedderSpec, EmbeddingRequest
from tapster.native.errors import TapsterError
from tapster.native.events import Event
from tapster.native.fidelity.cases import Turns
from tapster.native.memory import Fit
from tapster.native.request import CacheMode, EngineRequest
from tapster.native.settings import EngineSpec, LibrarySpec, ModelSettings

LENGTH = struct.Struct("<Q")

Value = TypeVar("Value")


class Command(Generic[Value]):
    """From the server. The engine answers with a `Result` that holds a `Value` or an error."""


@dataclass(frozen=True)
class Load(Command[ModelInfo]):
    spec: EngineSpec
    log_level: int


@dataclass(frozen=True)
class DryRun(Command[Fit]):
    spec: EngineSpec


@dataclass(frozen=True)
class LoadLibrary(Command[list[str]]):
    """Begins a trial. Gives the build's variants that this CPU can run, the best first."""

    spec: LibrarySpec


@dataclass(frozen=True)
class TryCpu(Command[None]):
    settings: ModelSettings


@dataclass(frozen=True)
class TryGpus(Command[None]):
    settings: ModelSettings
    # The back end that the build was chosen for, if any, which must then find a GPU.
    backend: str | None


@dataclass(frozen=True)
class Start(Command[str]):
    """Gives the prompt as the model sees it. The reply's events follow under the same number."""

    request: EngineRequest


@dataclass(frozen=True)
class Promote(Command[bool]):
    seed: int


@dataclass(frozen=True)
class Tokenize(Command[list[int]]):
    text: str
    add_bos: bool
    parse_special: bool


@dataclass(frozen=True)
class CountWithPictures(Command[int]):
    """Each picture's mark counts as the picture."""

    text: str
    add_bos: bool


@dataclass(frozen=True)
class Detokenize(Command[list[bytes]]):
    tokens: Sequence[int]


@dataclass(frozen=True)
class GetStatus(Command[Status]):
    pass


@dataclass(frozen=True)
class Forget(Command[None]):
    forgetting: Forgetting


@dataclass(frozen=True)
class StartProbe(Command[None]):
    turns: Turns


@dataclass(frozen=True)
class SplicesCuts(Command[bool]):
    mode: CacheMode


@dataclass(frozen=True)
class LoadEmbedder(Command[None]):
    """In place of `Load`. Such a process then answers only `Embed`."""

    spec: EmbedderSpec
    log_level: int


@dataclass(frozen=True)
class Embed(Command[Embedded]):
    request: EmbeddingRequest


@dataclass(frozen=True)
class Close(Command[None]):
    pass


@dataclass(frozen=True)
class Numbered:
    number: int
    command: Command[Any]


@dataclass(frozen=True)
class Cancel:
    """Stops the reply that the `Start` of this number began."""

    number: int


@dataclass(frozen=True)
class Result:
    number: int
    value: Any


@dataclass(frozen=True)
class Events:
    numbered: list[tuple[int, Event | TapsterError]]


@dataclass(frozen=True)
class LogLine:
    level: int
    text: str


@dataclass(frozen=True)
class LoadProgress:
    share: float


ToEngine = Numbered | Cancel
FromEngine = Result | Events | LogLine | LoadProgress


def pack(message: ToEngine | FromEngine) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data
