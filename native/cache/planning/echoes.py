"""Finds later passages that repeat the wording of a change.

Such a passage is about what changed. Its cells have copied the old fact, or never met the new one,
and the model looks to it first when it is asked.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens
from tapster.native.cache.planning.plan import Run
from tapster.native.cache.planning.tuning import TUNING

_MIXER = np.uint64(0x9E3779B97F4A7C15)

Span = tuple[int, int]


def echoes(prompt: Tokens, changes: Sequence[Span], runs: Sequence[Run]) -> list[Span]:
    """Spans of the moved `runs` to evaluate again. `changes` are the spans of new text."""
    if not changes:
        return []
    phrases = np.zeros(len(prompt) - TUNING.phrase + 1, np.uint64)
    for offset in range(TUNING.phrase):
        phrases = (phrases + prompt[offset : offset + len(phrases)].astype(np.uint64)) * _MIXER
    is_changed, is_moved = np.zeros((2, len(phrases)), np.bool_)
    for start, stop in changes:
        lead = TUNING.echo_lead if 0 < stop - start < TUNING.echo_lead else 0
        is_changed[max(0, start - lead) : max(0, stop - TUNING.phrase + 1)] = True
    for run in runs:
        is_moved[run.target : run.end] = True
    uses = np.flatnonzero(np.isin(phrases, phrases[is_changed], kind="sort"))
    _, which, counts = np.unique(phrases[uses], return_inverse=True, return_counts=True)
    first_change = np.full(len(counts), len(prompt))
    np.minimum.at(first_change, which[is_changed[uses]], uses[is_changed[uses]])
    is_echo = (
        (counts[which] <= TUNING.most_phrase_uses)
        & (uses > first_change[which])
        & is_moved[uses]
        & ~is_changed[uses]
    )
    return _latest_passages(uses[is_echo])


def _latest_passages(starts: NDArray[np.intp]) -> list[Span]:
    passages: list[Span] = []
    room = TUNING.most_echo_tokens
    apart = np.flatnonzero(np.diff(starts) > TUNING.phrase + TUNING.echo_trail) + 1
    for near in reversed(np.split(starts, apart)):
        reach = TUNING.phrases_in_a_row - 1
        if room > 0 and (near[reach:] - near[:-reach] == reach).any():
            stop = int(near[-1]) + TUNING.phrase + TUNING.echo_trail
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
