"""The pictures that the engine has seen of late, and their rows once they are encoded."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from weakref import WeakValueDictionary

import numpy as np

from tapster.native.arrays import Tokens
from tapster.native.errors import EngineError, RequestError
from tapster.native.libllama.context import Rows, Slice
from tapster.native.libllama.projector import Projector, TileShape, Tiling
from tapster.native.memory import MIB
from tapster.native.picture_tokens import MOST_EXTRA_CELLS, has_pictures, tile_tokens, tiles
from tapster.native.pictures import MARK, MOST_PICTURES, Picture, is_within_limits

log = logging.getLogger(__name__)

# For files and rows. The cells are in the cache; rows serve only to evaluate a picture again.
RAM_BUDGET = 512 * MIB
_BOOKKEEPING_BYTES = 2**16
# A tile is looked up by this many of its first tokens, which hold 30 bits of its hash each.
_KEY_TOKENS = 2


@dataclass(eq=False)
class _Tile:
    picture: Picture
    # Its place in the picture's layout.
    part: int
    shape: TileShape
    is_last: bool
    rows: Rows | None = None


@dataclass(eq=False)
class SeenPicture:
    """Whoever holds it can have its tokens evaluated."""

    picture: Picture
    tokens: Tokens
    tiles: list[_Tile]
    is_checked: bool = False

    @property
    def size(self) -> int:
        rows = sum(tile.rows.values.nbytes for tile in self.tiles if tile.rows)
        return _BOOKKEEPING_BYTES + len(self.picture.data) + rows

    def check(self) -> None:
        """A damaged picture must fail its own request, and not a step that others share."""
        if not self.is_checked:
            try:
                self.picture.pixels()
            except ValueError as error:
                raise RequestError(f"The request cannot be read: {error}.") from error
            self.is_checked = True


class Gallery:
    def __init__(self, projector: Projector, identity: str, most_in_a_step: int) -> None:
        """`identity` tells apart whatever would give other rows for the same picture."""
        self._projector, self._identity, self._most_in_a_step = projector, identity, most_in_a_step
        self._is_whole = projector.looks_both_ways or projector.has_grid_positions
        self._layout = lru_cache(256)(projector.layout)
        self._lock = threading.Lock()
        # By owner and mark. The first keeps them alive, the least recent first, and so do jobs.
        self._recent: OrderedDict[tuple[str, str], SeenPicture] = OrderedDict()
        self._alive: WeakValueDictionary[tuple[str, str], SeenPicture] = WeakValueDictionary()
        self._tiles: WeakValueDictionary[bytes, _Tile] = WeakValueDictionary()
        self._open: tuple[Picture, Tiling] | None = None
        self.encoded_tiles = 0

    def see(self, picture: Picture, owner: str) -> SeenPicture:
        """Safe on any thread. It reads no pixels."""
        key = (owner, picture.mark)
        with self._lock:
            seen = self._alive.get(key) or self._take_in(picture, owner)
            self._alive[key] = self._recent[key] = seen
            self._recent.move_to_end(key)
            self._trim()
        return seen

    def _take_in(self, picture: Picture, owner: str) -> SeenPicture:
        layout = self._layout(picture.width, picture.height)
        shapes = {n: part for n, part in enumerate(layout) if isinstance(part, TileShape)}
        parts, own = [], []
        for number, part in enumerate(layout):
            if isinstance(part, TileShape):
                self._check_shape(part)
                identity = repr((self._identity, owner, picture.mark, number))
                tokens = tile_tokens(identity, part.positions, part.cells, is_whole=self._is_whole)
                own.append(_Tile(picture, number, part, number == max(shapes)))
                self._tiles[_key(tokens)] = own[-1]
            parts.append(tokens if isinstance(part, TileShape) else part)
        return SeenPicture(picture, np.concatenate(parts), own)

    def _check_shape(self, shape: TileShape) -> None:
        if self._projector.looks_both_ways and shape.cells > self._most_in_a_step:
            raise RequestError(
                f"This model reads a picture's {shape.cells} tokens in one step. Restart Tapster "
                "with --batch-size and --ubatch-size of at least that."
            )
        if shape.positions < _KEY_TOKENS or shape.cells - shape.positions > MOST_EXTRA_CELLS:
            raise RequestError(f"A picture of {shape.cells} tokens is too small or too large.")

    def _trim(self) -> None:
        size = sum(seen.size for seen in self._recent.values())
        while size > RAM_BUDGET:
            size -= self._recent.popitem(last=False)[1].size

    def stand_ins(self, text: str) -> dict[str, list[int]]:
        """For counting: a token for each cell of each picture whose mark the text holds."""
        counted = {}
        for mark in islice(MARK.finditer(text), 4 * MOST_PICTURES):
            if is_within_limits(*(size := (int(mark[1]), int(mark[2])))):
                parts = self._layout(*size)
                cells = sum(p.cells if isinstance(p, TileShape) else len(p) for p in parts)
                counted[mark[0]] = [-1] * cells
        return counted

    def holding(self, tokens: Tokens) -> list[_Tile] | None:
        """The tiles among these tokens, which stay while they are held. None if one has gone."""
        found = [self._tiles.get(_key(tokens[start:stop])) for start, stop in tiles(tokens)]
        return None if None in found else list(filter(None, found))

    def narrowed(self, part: Slice, tokens: Tokens) -> Slice:
        """Makes a slice of these tokens all text, or all of one tile, which it may encode."""
        if not has_pictures(part.tokens):
            return part
        first, last = part.position, part.position + len(part.tokens)
        start, stop = next(span for span in tiles(tokens) if span[1] > first)
        if first < start:
            return replace(part, tokens=tokens[first:start], wants_logits=False)
        rows = self._rows(self._tiles[_key(tokens[start:stop])])
        if self._is_whole:
            assert first == start
        else:
            stop = min(stop, last)
            rows = replace(rows, values=rows.values[first - start : stop - start])
        return replace(part, tokens=tokens[first:stop], wants_logits=False, rows=rows)

    def _rows(self, tile: _Tile) -> Rows:
        if tile.rows is None:
            tiling = self._tiling(tile.picture)
            if tile.part >= len(tiling.layout) or tiling.layout[tile.part] != tile.shape:
                raise EngineError("libmtmd cut a picture otherwise than it had said it would.")
            tile.rows = self._projector.encode(tiling, tile.part)
            self.encoded_tiles += 1
            if tile.is_last:
                log.info("Encoded a picture of %d by %d.", tile.picture.width, tile.picture.height)
                self.close()
            with self._lock:
                self._trim()
        return tile.rows

    def _tiling(self, picture: Picture) -> Tiling:
        """Its pixels are large, so only the picture that is being encoded keeps them."""
        if self._open is None or self._open[0] is not picture:
            self.close()
            pixels = picture.pixels()
            self._open = picture, self._projector.tiling(*pixels.size, pixels.tobytes())
        return self._open[1]

    def forget(self, is_forgotten: Callable[[str], bool]) -> None:
        self.close()
        with self._lock:
            for key in [key for key in self._recent if is_forgotten(key[0])]:
                del self._recent[key]

    def close(self) -> None:
        """Frees the pixels of the last picture."""
        if self._open:
            self._open[1].close()
            self._open = None


def _key(tile: Tokens) -> bytes:
    return tile[:_KEY_TOKENS].tobytes()
