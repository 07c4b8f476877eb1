"""The fewest tokens that any cache could evaluate: those in no run that an earlier turn held."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tapster.native.arrays import shared_prefix_length

_SHORTEST_RUN = 16


def new_tokens(turns: list[tuple[list[int], list[int]]]) -> Iterator[int]:
    """Takes each turn's prompt, and its prompt with the reply."""
    places: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
    for prompt, with_reply in turns:
        reusable, position, new = np.array(prompt[:-1], np.int32), 0, 1
        while position < len(reusable):
            earlier = places.get(tuple(prompt[position : position + _SHORTEST_RUN]), [])
            run = max((shared_prefix_length(e, reusable[position:]) for e in earlier), default=0)
            new += run == 0
            position += run or 1
        yield new
        stored = np.array(with_reply, np.int32)
        for start in range(len(stored) - _SHORTEST_RUN + 1):
            places[tuple(with_reply[start : start + _SHORTEST_RUN])].append(stored[start:])
