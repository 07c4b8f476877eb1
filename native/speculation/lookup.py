"""Drafts by finding the reply's last tokens earlier in the context, and copying what followed."""

from typing import NamedTuple

import numpy as np

from tapster.native.arrays import Tokens

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 8
# The chance that a copied token is right, by the length of the match, until a reply shows better.
_FIRST_CHANCES = {2: 0.25, 3: 0.3, 4: 0.4, 5: 0.5, 6: 0.6, 7: 0.65, 8: 0.8}
_WEIGHT_OF_FIRST = 4
_FADING = 0.97


class Found(NamedTuple):
    matched: int
    following: Tokens


def look_up(tokens: Tokens, most: int) -> Found | None:
    """The latest of the longest matches."""
    places, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while len(places) and matched < min(_LONGEST_MATCH, len(tokens)):
        deeper = places[places >= matched]
        deeper = deeper[tokens[deeper - matched] == tokens[-1 - matched]]
        if not len(deeper):
            break
        places, matched = deeper, matched + 1
    if matched < _SHORTEST_MATCH:
        return None
    following = tokens[places[-1] + 1 :][:most]
    # A picture's cells have negative ids, and cannot be written.
    written = np.flatnonzero(following < 0)
    following = following[: written[0]] if len(written) else following
    return Found(matched, following) if len(following) else None


class HitRates:
    """One reply's record. A lookup is scored whether or not it was tried, so learning is free."""

    def __init__(self) -> None:
        self._hits = {length: _WEIGHT_OF_FIRST * p for length, p in _FIRST_CHANCES.items()}
        self._tries = dict.fromkeys(_FIRST_CHANCES, float(_WEIGHT_OF_FIRST))

    def chances(self, found: Found) -> list[float]:
        """Of each token, given those before it."""
        lengths = (min(found.matched + n, _LONGEST_MATCH) for n in range(len(found.following)))
        return [self._hits[length] / self._tries[length] for length in lengths]

    def record(self, found: Found, written: Tokens) -> None:
        for number, (copied, token) in enumerate(zip(found.following, written, strict=False)):
            length = min(found.matched + number, _LONGEST_MATCH)
            self._hits[length] = _FADING * self._hits[length] + bool(copied == token)
            self._tries[length] = _FADING * self._tries[length] + 1
            if copied != token:
                return
