"""The repeat, presence and frequency penalties."""

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Logits, Tokens
from tapster.native.libllama.samplers import Candidates
from tapster.native.request import Sampling


class Penalties:
    """Ours, since llama.cpp's looks every candidate up in a hash map and cannot spare newlines."""

    def __init__(
        self, settings: Sampling, history: Tokens, vocabulary_size: int, spared: int | None
    ) -> None:
        self._settings = settings
        self._spared = spared
        self._window = history[-(settings.penalty_range or len(history)) :]
        self._counts = np.bincount(self._window, minlength=vocabulary_size).astype(np.float32)
        self._strengths = np.ones(vocabulary_size, np.float32)

    def accept(self, token: int) -> None:
        if len(self._window) == self._settings.penalty_range:
            self._counts[self._window[0]] -= 1
            self._window = self._window[1:]
        self._window = np.append(self._window, np.int32(token))
        self._counts[token] += 1

    def apply_to_row(self, logits: Logits) -> None:
        seen = np.flatnonzero(self._is_punished())
        logits[seen] = self._punished(logits[seen], seen)

    def apply(self, candidates: Candidates) -> None:
        logits, ids = candidates.logits, candidates.ids
        seen = np.flatnonzero(self._is_punished()[ids])
        logits[seen] = self._punished(logits[seen], ids[seen])
        candidates.mark_unsorted()

    def _is_punished(self) -> NDArray[np.bool_]:
        if self._spared is not None:
            self._counts[self._spared] = 0
        return self._counts > 0

    def _punished(self, logits: Logits, ids: NDArray[np.integer]) -> Logits:
        settings = self._settings
        if settings.penalty_slope not in (0, 1):
            # Of a token's several places in the window, the last is assigned last and so counts.
            self._strengths[self._window] = _ramp(len(self._window), settings.penalty_slope)
        repeat = 1 + (settings.repeat_penalty - 1) * self._strengths[ids]
        flat = self._counts[ids] * settings.frequency_penalty + settings.presence_penalty
        punished: Logits = np.where(logits > 0, logits / repeat, logits * repeat) - flat
        return punished


def _ramp(length: int, slope: float) -> NDArray[np.floating]:
    """The share of the repeat penalty at each place in the window, oldest first."""
    if slope < 1:
        # KoboldCpp's rule, which gives a slope above 1 no meaning; there KoboldAI's curve holds.
        return np.where(np.arange(length) < length // 2, slope, 1.0)
    place = np.linspace(1, -1, length)[::-1]
    return (slope * place / (1 + np.abs(place) * (slope - 1)) + 1) / 2
