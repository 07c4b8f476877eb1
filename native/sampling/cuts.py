"""Top-k and top-p. One of them usually meets the whole vocabulary, where llama.cpp's are slow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Logits
from tapster.native.libllama.samplers import Candidates, LlamaSampler

Indexes = NDArray[np.intp]


@dataclass(frozen=True)
class Cut:
    survivors: Callable[[Logits], Indexes]

    def apply(self, candidates: Candidates) -> None:
        kept = self.survivors(np.ascontiguousarray(candidates.logits))
        candidates.fill(candidates.logits[kept], candidates.ids[kept])

    def accept(self, token: int) -> None:
        """A cut remembers nothing."""


def _best_first(logits: Logits, indexes: Indexes) -> Indexes:
    return indexes[np.argsort(-logits[indexes])]


def top_k(logits: Logits, k: int) -> Indexes:
    if k >= len(logits):
        return np.arange(len(logits))
    # The k-th best of a part is no better than the k-th best of all, and far cheaper to find.
    floor = np.partition(logits[: max(k, len(logits) // 16)], -k)[-k]
    return _best_first(logits, np.flatnonzero(logits >= floor))[:k]


def top_p(logits: Logits, p: float, min_keep: int) -> Indexes:
    weights = logits - logits.max()
    np.exp(weights, out=weights)
    total = float(weights.sum())
    # All tokens under this weight together hold less than 1 - p, so none of them can stay.
    floor = min(1, (1 - p) * total / len(weights))
    best = _best_first(logits, np.flatnonzero(weights >= floor))
    count = int(np.cumsum(weights[best], dtype=np.float64).searchsorted(p * total)) + 1
    return best[:count] if min(count, len(best)) >= min_keep else top_k(logits, min_keep)


@dataclass(frozen=True)
class AmongPossible:
    """For the samplers that pass the likeliest tokens over, and so might keep only banned ones."""

    sampler: LlamaSampler

    def apply(self, candidates: Candidates) -> None:
        Cut(lambda logits: np.flatnonzero(np.isfinite(logits))).apply(candidates)
        self.sampler.apply(candidates)

    def accept(self, token: int) -> None:
        self.sampler.accept(token)
