"""Finds later passages that repeat the wording of a change.

Such a passage is about what changed. Its cells have copied the old fact, or never met the new one,
and the model looks to it first when it is asked.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens
from tapster.native.cache.plan import Run

PHRASE = 5
# A passage needs this many phrases in a row, as fewer repeat by chance.
_IN_A_ROW = 3
# An edit of a word or two is known by the words before it.
_LEAD = 12
# What a passage says of the phrase follows it.
_TRAIL = 8
# A phrase that comes more often than this is markup or a habit of speech.
_MOST_USES = 6
# Each passage costs a step of its own, so near ones are joined, and only the latest are redone.
_NEAR = 16
MOST_TOKENS = 64
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Span = tuple[int, int]


def echoes(prompt: Tokens, changes: Sequence[Span], runs: Sequence[Run]) -> list[Span]:
    """Spans of the moved `runs` to evaluate again. `changes` are the spans of new text."""
    if not changes:
        return []
    phrases = np.zeros(len(prompt) - PHRASE + 1, np.uint64)
    for offset in range(PHRASE):
        phrases = (phrases + prompt[offset : offset + len(phrases)].astype(np.uint64)) * _MIXER
    is_changed, is_moved = np.zeros((2, len(phrases)), np.bool_)
    for start, stop in changes:
        lead = _LEAD if 0 < stop - start < _LEAD else 0
        is_changed[max(0, start - lead) : max(0, stop - PHRASE + 1)] = True
    for run in runs:
        is_moved[run.target : run.end] = True
    uses = np.flatnonzero(np.isin(phrases, phrases[is_changed], kind="sort"))
    _, which, counts = np.unique(phrases[uses], return_inverse=True, return_counts=True)
    first_change = np.full(len(counts), len(prompt))
    np.minimum.at(first_change, which[is_changed[uses]], uses[is_changed[uses]])
    is_echo = (
        (counts[which] <= _MOST_USES)
        & (uses > first_change[which])
        & is_moved[uses]
        & ~is_changed[uses]
    )
    return _latest_passages(uses[is_echo])


def _latest_passages(starts: NDArray[np.intp]) -> list[Span]:
    passages: list[Span] = []
    room = MOST_TOKENS
    apart = np.flatnonzero(np.diff(starts) > PHRASE + _TRAIL + _NEAR) + 1
    for near in reversed(np.split(starts, apart)):
        reach = _IN_A_ROW - 1
        if room > 0 and (near[reach:] - near[:-reach] == reach).any():
            stop = int(near[-1]) + PHRASE + _TRAIL
            passages.append((max(int(near[0]), stop - room), stop))
            room -= stop - passages[-1][0]
    return passages


def without(runs: Sequence[Run], spans: Sequence[Span]) -> list[Run]:
    kept = list(runs)
    for start, stop in spans:
        kept = [
            replace(run, origin=run.origin + low - run.target, target=low, length=high - low)
            for run in kept
            for low, high in ((run.target, min(run.end, start)), (max(run.target, stop), run.end))
            if low < high
        ]
    return kept
