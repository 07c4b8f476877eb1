"""What the two processes say to each other. Each message is a pickle behind its length."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tapster.native.backend import Forgetting, ModelInfo, Status
from tapster.native.embeddings import Embedded, EmbedderSpec, EmbeddingRequest
from tapster.native.errors import TapsterError
from tapster.native.events import Event
from tapster.native.fidelity.cases import Turns
from tapster.native.memory import Fit
from tapster.native.request import CacheMode, EngineRequest
from tapster.native.settings import EngineSpec, LibrarySpec, ModelSettings

LENGTH = struct.Struct("<Q")


class WorkerCalls(Protocol):
    """What the server may ask of any such process. Their names are sent, as a `Call`."""

    def load(self, spec: EngineSpec, log_level: int) -> ModelInfo: ...
    def dry_run(self, spec: EngineSpec) -> Fit: ...
    def load_embedder(self, spec: EmbedderSpec, log_level: int) -> None: ...
    def embed(self, request: EmbeddingRequest) -> Embedded: ...
    def load_library(self, spec: LibrarySpec) -> list[str]: ...
    def try_cpu(self, settings: ModelSettings) -> None: ...
    def try_gpus(self, settings: ModelSettings, backend: str | None) -> None: ...
    def start(self, stream: int, request: EngineRequest) -> str: ...


class EngineCalls(Protocol):
    """What it may ask of the engine, once a model is loaded."""

    def promote(self, seed: int) -> bool: ...
    def tokenize(self, text: str, add_bos: bool, parse_special: bool) -> list[int]: ...
    def count_tokens(self, text: str, add_bos: bool) -> int: ...
    def pieces(self, tokens: Sequence[int]) -> list[bytes]: ...
    def status(self) -> Status: ...
    def forget(self, forgetting: Forgetting) -> None: ...
    def start_probe(self, turns: Turns) -> None: ...
    def splices_cuts(self, mode: CacheMode) -> bool: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Call:
    """Its `Result` holds a value or an error."""

    number: int
    name: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Cancel:
    stream: int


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


ToEngine = Call | Cancel
FromEngine = Result | Events | LogLine | LoadProgress


def pack(message: ToEngine | FromEngine) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data
