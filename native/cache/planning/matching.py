"""Finds the runs of tokens that a stored sequence shares with a prompt, wherever they lie."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens, shared_prefix_length

Hashes = NDArray[np.uint64]

WINDOW = 16
# A stored sequence is indexed at every eighth window, so a run of 31 tokens holds two of them.
STRIDE = 8
# Bounds the work on text that repeats itself all the way through.
_MOST_MATCHES = 512
_MIXERS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93)


class Match(NamedTuple):
    target: int
    origin: int
    length: int


def window_hashes(tokens: Tokens) -> Hashes:
    """One hash for each run of WINDOW tokens, built by doubling the width four times."""
    hashes = tokens.astype(np.uint64) + np.uint64(1)
    for level, mixer in enumerate(_MIXERS):
        mixed = hashes * np.uint64(mixer)
        mixed ^= mixed >> np.uint64(29)
        hashes = mixed[: -(1 << level)] + hashes[1 << level :]
    return hashes


def anchors_of(tokens: Tokens) -> Hashes:
    return window_hashes(tokens)[::STRIDE].copy()


class WindowIndex:
    """Where each window of a prompt lies. A collision loses one window, which a run can spare."""

    def __init__(self, prompt: Tokens) -> None:
        self._prompt = prompt
        self._hashes = window_hashes(prompt)
        size = 16 << len(self._hashes).bit_length()
        self._mask = np.uint64(size - 1)
        self._positions = np.zeros(size, np.int32)
        self._positions[self._slots(self._hashes)] = np.arange(len(self._hashes), dtype=np.int32)

    def _slots(self, hashes: Hashes) -> NDArray[np.int64]:
        return (hashes & self._mask).view(np.int64)

    def _hits(self, anchors: Hashes) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
        if not len(self._hashes):
            return np.empty(0, np.intp), np.empty(0, np.int32)
        targets = self._positions.take(self._slots(anchors))
        found = np.flatnonzero(self._hashes.take(targets) == anchors)
        return found * STRIDE, targets[found]

    def share_found(self, anchors: Hashes) -> float:
        """About how much of a stored sequence the prompt holds."""
        return len(self._hits(anchors)[0]) / max(1, len(anchors))

    def matches(self, tokens: Tokens, anchors: Hashes, start: int) -> list[Match]:
        """Shared runs from the prompt's position `start` on, in order and without overlap."""
        origins, targets = self._hits(anchors)
        distances = targets - origins
        # A lone anchor is a stock phrase, or a repeated line matched with the wrong twin.
        paired = np.flatnonzero((distances[1:] == distances[:-1]) & (targets[1:] + WINDOW > start))
        origins, targets = origins[paired], targets[paired]
        found: list[Match] = []
        index = 0
        while index < len(origins) and len(found) < _MOST_MATCHES:
            match = self._extend(tokens, int(origins[index]), int(targets[index]))
            found.append(match)
            index = max(index + 1, int(origins.searchsorted(match.origin + match.length)))
        return without_overlap(found, start)

    def _extend(self, tokens: Tokens, origin: int, target: int) -> Match:
        after = shared_prefix_length(tokens[origin:], self._prompt[target:])
        before = shared_prefix_length(tokens[:origin][::-1], self._prompt[:target][::-1])
        return Match(target - before, origin - before, before + after)


def without_overlap(matches: list[Match], start: int) -> list[Match]:
    """In order, and only from the prompt's position `start` on."""
    kept = []
    for target, origin, length in sorted(matches, key=lambda m: (m.target, -m.length)):
        overlap = max(0, start - target)
        if overlap < length:
            kept.append(Match(target + overlap, origin + overlap, length - overlap))
            start = target + length
    return kept
