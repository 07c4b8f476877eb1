"""How a picture stands among tokens, so that the cache treats it as it treats text.

A projector turns a picture into one or more tiles, and a tile into rows that take the place of
tokens. Each of a tile's positions gets a negative number made from the picture's content: even
ones, and an odd one at its end. That last one also says whether the tile must be evaluated in one
piece, and how many more cells than positions it takes. Under M-RoPE a tile of 20 by 30 cells takes
30 positions.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens

_IS_LAST, _IS_WHOLE, _EXTRA_SHIFT = 1, 2, 2
MOST_EXTRA_CELLS = 2**16 - 1
_FLAGS = MOST_EXTRA_CELLS << _EXTRA_SHIFT | _IS_WHOLE | _IS_LAST


def tile_tokens(identity: str, positions: int, cells: int, *, is_whole: bool) -> Tokens:
    bits = hashlib.shake_256(identity.encode()).digest(4 * positions)
    tokens: Tokens = np.frombuffer(bits, "<i4") & ~_IS_LAST | np.int32(-(2**31))
    flags = (cells - positions) << _EXTRA_SHIFT | _IS_WHOLE * is_whole | _IS_LAST
    tokens[-1] = tokens[-1] & ~_FLAGS | flags
    return tokens


def has_pictures(tokens: Tokens) -> bool:
    return bool(len(tokens) and tokens.min() < 0)


def _are_last(tokens: Tokens) -> NDArray[np.bool_]:
    return np.asarray((tokens < 0) & (tokens & _IS_LAST > 0))


def _extra_cells(tokens: Tokens) -> NDArray[np.int32]:
    return np.where(_are_last(tokens), tokens >> _EXTRA_SHIFT & MOST_EXTRA_CELLS, 0)


def cells_of(tokens: Tokens) -> int:
    """The room that they take in the pool."""
    return len(tokens) + (int(_extra_cells(tokens).sum()) if has_pictures(tokens) else 0)


def tiles(tokens: Tokens) -> list[tuple[int, int]]:
    """The start and the stop of each. The last may be unfinished."""
    if not has_pictures(tokens):
        return []
    is_inside = tokens < 0
    goes_on = is_inside & ~_are_last(tokens)
    goes_on[-1] = False
    starts = np.flatnonzero(is_inside & ~np.roll(goes_on, 1))
    stops = np.flatnonzero(is_inside & ~goes_on) + 1
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def whole_tiles(tokens: Tokens) -> list[tuple[int, int]]:
    """Those that no run may start or end inside."""
    flags = _IS_LAST | _IS_WHOLE
    return [(start, stop) for start, stop in tiles(tokens) if tokens[stop - 1] & flags == flags]


def ending_in(tokens: Tokens, cells: int) -> Tokens:
    """The longest ending that takes no more cells, and does not start inside a tile."""
    if not has_pictures(tokens):
        return tokens[max(0, len(tokens) - cells) :]
    taken = np.cumsum((1 + _extra_cells(tokens))[::-1])
    first = len(tokens) - int(taken.searchsorted(cells, "right"))
    return tokens[next((stop for start, stop in tiles(tokens) if start < first < stop), first) :]
