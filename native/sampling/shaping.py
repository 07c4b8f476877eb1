"""The samplers that llama.cpp lacks: top-a, tail-free and smoothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tapster.native.arrays import Logits
from tapster.native.libllama.samplers import Candidates

# As in KoboldCpp, these see only the best tokens, which spares sorting the whole vocabulary.
SHORTLIST = 5000


@dataclass(frozen=True)
class Shaper:
    """Calls `shape` on the logits, best first; it returns those that stay, changed or not."""

    shape: Callable[[Logits], Logits]
    min_keep: int = 0

    def apply(self, candidates: Candidates) -> None:
        logits = candidates.logits
        best = np.flatnonzero(np.isfinite(logits))
        if len(best) > SHORTLIST:
            best = np.argpartition(logits, -SHORTLIST)[-SHORTLIST:]
        best = best[np.argsort(-logits[best])]
        shaped = self.shape(logits[best])
        if len(shaped) < self.min_keep:
            shaped = logits[best[: self.min_keep]]
        candidates.fill(shaped, candidates.ids[best[: len(shaped)]])

    def accept(self, token: int) -> None:
        """None of these remembers anything."""


def _probabilities(logits: Logits) -> Logits:
    weights: Logits = np.exp(logits - logits[0])
    weights /= weights.sum()
    return weights


def top_a(logits: Logits, a: float) -> Logits:
    probabilities = _probabilities(logits)
    return logits[: max(1, int((probabilities >= a * probabilities[0] ** 2).sum()))]


def tail_free(logits: Logits, z: float) -> Logits:
    """Cuts where the share z of the probability curve's bending lies behind."""
    bends = np.abs(np.diff(_probabilities(logits), n=2))
    if not bends.sum():
        return logits
    return logits[: max(1, int((np.cumsum(bends) / bends.sum() <= z).sum()))]


def smooth(logits: Logits, factor: float, curve: float) -> Logits:
    below = logits - logits[0]
    drop = factor * below**2 * ((3 - curve) / 2 - (curve - 1) / 2 * below)
    smoothed: Logits = logits[0] - drop
    return smoothed
