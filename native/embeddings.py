"""What an embedding model or a reranker is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tapster.native.settings import LibrarySpec

Pooling = Literal["mean", "cls", "last"]
Vectors = NDArray[np.float32]
# Text, or token ids.
Input = str | tuple[int, ...]


@dataclass(frozen=True)
class EmbedderSpec:
    path: Path
    name: str
    library: LibrarySpec
    reranks: bool
    most_tokens: int
    # None leaves these two to the model and the machine.
    pooling: Pooling | None = None
    threads: int | None = None
    uses_gpu: bool = False


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: Sequence[Input]
    # With a query, the inputs are documents to score against it.
    query: str | None = None
    # Otherwise an input that is too long is refused.
    may_cut: bool = True
    # The number that the first input has for the caller.
    first: int = 0
    # For a remote server, which may have several.
    model: str = ""


@dataclass(frozen=True)
class Embedded:
    model: str
    # A row for each input. A reranker's holds the score.
    vectors: Vectors
    tokens: int
    # The numbers of the inputs that lost their end.
    cut: tuple[int, ...] = ()
