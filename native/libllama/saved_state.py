"""The bytes in which libllama saves a sequence, taken apart and put together again.

They hold a header, then the cells of each KV cache, and last any recurrent state. A model with a
sliding window has two caches: the one for full attention, and then the window's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Bytes

_HEADER_BYTES = 8
# A cell's numbers are its position, a count and its sequence. M-RoPE adds x, y and the token.
CELL_WIDTHS = (3, 6)
_X_AND_Y = slice(2, 4)
Rows = slice | NDArray[np.intp]


@dataclass(frozen=True)
class Tensor:
    """One layer's keys or values."""

    # Its type, and then a row's size, or if it is transposed an element's size and the width.
    head: NDArray[np.int32]
    # A row for each cell. If it is transposed, a column.
    data: NDArray[Any]
    is_transposed: bool = False

    @property
    def type(self) -> int:
        return int(self.head[0])

    def only(self, cells: Rows) -> "Tensor":
        return replace(self, data=self.data[:, cells] if self.is_transposed else self.data[cells])


@dataclass(frozen=True)
class Cells:
    """What one KV cache holds of a sequence, in the pool's order and not by position."""

    numbers: NDArray[np.int32]
    # Whether values are transposed, the layers, and the sizes of the keys' and values' mixing.
    head: NDArray[np.int32]
    keys: Sequence[Tensor] = ()
    values: Sequence[Tensor] = ()

    @property
    def positions(self) -> NDArray[np.int32]:
        return self.numbers[:, 0]

    @property
    def hadamard_size(self) -> int:
        return int(self.head[2])

    def between(self, start: int, stop: int) -> "Cells":
        found = np.flatnonzero((start <= self.positions) & (self.positions < stop))
        is_run = len(found) and found[-1] - found[0] + 1 == len(found)
        # A slice copies nothing.
        return self.only(slice(found[0], found[-1] + 1) if is_run else found)

    def only(self, rows: Rows) -> "Cells":
        keys, values = ([tensor.only(rows) for tensor in part] for part in (self.keys, self.values))
        return Cells(self.numbers[rows], self.head, keys, values)

    def renumber(self, distance: int) -> None:
        """In place. The keys have yet to be turned."""
        self.numbers[:, 0] += distance
        if self.numbers.shape[1] > CELL_WIDTHS[0]:
            self.numbers[:, _X_AND_Y] += distance

    def parts(self) -> list[NDArray[Any]]:
        counts = np.array([1, len(self.numbers)], np.int32)
        if not len(self.numbers):
            return [counts]
        tensors = (
            part for tensor in (*self.keys, *self.values) for part in (tensor.head, tensor.data)
        )
        return [counts, self.numbers, self.head, *tensors]


NO_CELLS = Cells(np.empty((0, CELL_WIDTHS[0]), np.int32), np.zeros(4, np.int32))


@dataclass(frozen=True)
class SavedState:
    header: Bytes
    caches: Sequence[Cells]
    recurrent: Bytes

    def _parts(self) -> list[NDArray[Any]]:
        return [self.header, *(p for cells in self.caches for p in cells.parts()), self.recurrent]

    @property
    def size(self) -> int:
        return sum(part.nbytes for part in self._parts())

    def pack(self, room: Bytes | None = None, *, with_keys: bool = True) -> Bytes:
        """At the start of `room`, if there is one. Without the keys, their place is left open."""
        data, at = np.empty(self.size, np.uint8) if room is None else room[: self.size], 0
        keys = {id(keys.data) for cells in self.caches for keys in cells.keys}
        for part in self._parts():
            if with_keys or id(part) not in keys:
                data[at : at + part.nbytes].view(part.dtype).reshape(part.shape)[...] = part
            at += part.nbytes
        return data


@dataclass(frozen=True)
class StateLayout:
    cell_width: int
    caches: int
    # Latent attention keeps only keys.
    has_values: bool

    def parse(self, data: Bytes) -> SavedState:
        """The result is a view of `data`. Raises ValueError if that has another layout."""
        reader = _Reader(data)
        header = reader.take(np.uint8, _HEADER_BYTES)
        caches = [self._cells(reader) for _ in range(self.caches)]
        return SavedState(header, caches, data[reader.at :])

    def _cells(self, reader: "_Reader") -> Cells:
        streams, count = reader.take(np.int32, 2).tolist()
        if streams != 1:
            raise ValueError("it has several streams")
        if not count:
            return NO_CELLS
        numbers, head = reader.take(np.int32, count, self.cell_width), reader.take(np.int32, 4)
        is_transposed, layers = head[:2].tolist()
        if (numbers[:, 1] != 1).any() or is_transposed not in (0, 1) or not 0 <= layers <= 1024:
            raise ValueError("its cells have other numbers")
        keys = [reader.tensor(count, is_transposed=False) for _ in range(layers)]
        value_layers = layers if self.has_values else 0
        values = [
            reader.tensor(count, is_transposed=bool(is_transposed)) for _ in range(value_layers)
        ]
        return Cells(numbers, head, keys, values)


class _Reader:
    def __init__(self, data: Bytes) -> None:
        self._data, self.at = data, 0

    def take(self, dtype: Any, *shape: int) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not 0 <= size <= len(self._data) - self.at:
            raise ValueError("it ends too early")
        self.at += size
        array: NDArray[Any] = self._data[self.at - size : self.at].view(dtype)
        return array.reshape(shape)

    def tensor(self, cells: int, *, is_transposed: bool) -> Tensor:
        head = self.take(np.int32, 3)
        _, size, width = head.tolist()
        if not is_transposed:
            return Tensor(head, self.take(np.uint8, cells, size))
        if size not in (2, 4):
            raise ValueError("its values have another type")
        return Tensor(head, self.take(f"u{size}", width, cells), is_transposed=True)


def recurrent_at(state: Bytes, length: int) -> Bytes:
    """A copy that follows this many tokens. Only its heading knows a position."""
    moved = state.copy()
    moved[4:8].view(np.int32)[0] = length - 1
    return moved
