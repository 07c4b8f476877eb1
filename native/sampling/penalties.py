"""The repeat, presence and frequency penalties."""

from collections import deque

import numpy as np

from tapster.native.arrays import Logits, Tokens
from tapster.native.libllama.samplers import Candidates
from tapster.native.request import Sampling


class Penalties:
    """Ours, since llama.cpp's looks every candidate up in a hash map and cannot spare newlines."""

    def __init__(
        self, settings: Sampling, prompt: Tokens, vocabulary_size: int, spared: int | None
    ) -> None:
        self._settings = settings
        self._spared = spared
        recent = prompt[-settings.penalty_range :] if settings.penalty_range else prompt
        self._window = deque(recent.tolist(), settings.penalty_range)
        self._counts = np.bincount(recent, minlength=vocabulary_size).astype(np.float32)

    def accept(self, token: int) -> None:
        if len(self._window) == self._window.maxlen:
            self._counts[self._window[0]] -= 1
        self._window.append(token)
        self._counts[token] += 1

    def apply_to_row(self, logits: Logits) -> None:
        self._punish(logits, self._seen_counts())

    def apply(self, candidates: Candidates) -> None:
        self._punish(candidates.logits, self._seen_counts()[candidates.ids])
        candidates.mark_unsorted()

    def _seen_counts(self) -> Logits:
        if self._spared is not None:
            self._counts[self._spared] = 0
        return self._counts

    def _punish(self, logits: Logits, counts: Logits) -> None:
        settings = self._settings
        seen = np.flatnonzero(counts > 0)
        old, repeat = logits[seen], settings.repeat_penalty
        logits[seen] = np.where(old > 0, old / repeat, old * repeat) - (
            counts[seen] * settings.frequency_penalty + settings.presence_penalty
        )
