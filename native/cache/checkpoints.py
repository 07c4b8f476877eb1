"""Chooses the lengths at which a model's state is kept for going back to."""

from collections.abc import Collection, Sequence

import numpy as np

from tapster.native.arrays import Tokens

MOST_CHECKPOINTS = 16
# Notes at a depth, edits and trimmed replies fall among the last turns.
_RECENT = 10


def checkpoints_for(prompt: Tokens, turn_ends: Collection[int], newline: int | None) -> list[int]:
    after = np.flatnonzero(np.isin(prompt[:-1], list(turn_ends))) + 1
    if not len(after):
        # Formats such as Alpaca have no end-of-turn token.
        after = np.flatnonzero(prompt[:-1] == newline) + 1
    return thin_out(sorted({*after.tolist(), len(prompt) - 1} - {0}), MOST_CHECKPOINTS)


def thin_out(lengths: Sequence[int], most: int) -> list[int]:
    """Keeps the latest ones and the first, which ends the system text, and spreads the rest."""
    most = max(1, min(most, MOST_CHECKPOINTS))
    if len(lengths) <= most:
        return list(lengths)
    recent = max(1, min(_RECENT, most - 1))
    older = np.array(lengths[:-recent])
    wanted = np.linspace(older[0], older[-1], most - recent, endpoint=False)
    return [*np.unique(older[older.searchsorted(wanted)]).tolist(), *lengths[-recent:]]
