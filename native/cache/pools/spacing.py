"""Chooses the lengths at which a model's state is kept for going back to."""

from collections.abc import Collection, Sequence

import numpy as np

from tapster.native.arrays import Tokens
from tapster.native.cache.blocks import Block
from tapster.native.cache.entry import Entry
from tapster.native.cache.lease import Lease

MOST_CHECKPOINTS = 16
# Notes at a depth, edits and trimmed replies fall among the last turns.
_RECENT = 10
# Kept besides, at the places where the chat has changed before.
_MOST_EDGES = 8
# Two entries of lore may begin with the same words, so a change is seen a little late.
EDGE_MARGIN = 4
# A reply that may take tokens back has a checkpoint this often, and keeps the last two.
REPLY_STEP = 32


def checkpoints_for(prompt: Tokens, turn_ends: Collection[int], newline: int | None) -> set[int]:
    after = np.flatnonzero(np.isin(prompt[:-1], list(turn_ends))) + 1
    if not len(after):
        # Formats such as Alpaca have no end-of-turn token.
        after = np.flatnonzero(prompt[:-1] == newline) + 1
    return set(thin_out(sorted({*after.tolist(), len(prompt) - 1} - {0}), MOST_CHECKPOINTS))


def spread(lengths: Collection[int], distance: int) -> set[int]:
    """The last, which a swipe needs, and of the others those that are far enough apart."""
    kept: list[int] = []
    for length in sorted(lengths, reverse=True):
        if not kept or kept[-1] - length >= distance:
            kept.append(length)
    return set(kept)


def keep_checkpoint(lease: Lease, state: Block, budget: int) -> None:
    checkpoints = lease.entry.checkpoints
    checkpoints[lease.length] = state
    if lease.length > lease.prompt_length:
        for at in sorted(at for at in checkpoints if at > lease.prompt_length)[:-2]:
            del checkpoints[at]
    else:
        thin_out_checkpoints(lease.entry, budget)


def thin_out_checkpoints(entry: Entry, budget: int) -> None:
    """`budget` is in bytes."""
    if entry.checkpoints:
        most = budget // max(state.size for state in entry.checkpoints.values())
        edges = sorted(entry.edges & entry.checkpoints.keys())[: min(_MOST_EDGES, most // 3)]
        others = thin_out(sorted(entry.checkpoints.keys() - edges), most - len(edges))
        entry.checkpoints = {at: entry.checkpoints[at] for at in sorted({*edges, *others})}


def thin_out(lengths: Sequence[int], most: int) -> list[int]:
    """Keeps the latest ones and the first, which ends the system text, and spreads the rest."""
    most = max(1, min(most, MOST_CHECKPOINTS))
    if len(lengths) <= most:
        return list(lengths)
    recent = max(1, min(_RECENT, most - 1))
    older = np.array(lengths[:-recent])
    wanted = np.linspace(older[0], older[-1], most - recent, endpoint=False)
    return [*np.unique(older[older.searchsorted(wanted)]).tolist(), *lengths[-recent:]]
