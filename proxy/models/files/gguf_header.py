"""Reads a GGUF as far as its weights, which may not have been downloaded."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

# Gemma's, with a quarter of a million tokens, has 16 MB.
MOST_BYTES = 128 * 2**20
_STRING, _ARRAY = 8, 9
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_SHORT, _LONG = struct.Struct("<I"), struct.Struct("<Q")


class _Walk:
    """The format does not say how long its header is, so every value is stepped over."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._data, self._at = chunks, bytearray(), 0
        if self.take(4) != b"GGUF":
            raise ValueError("it is no GGUF")
        self.take(4)
        self.tensors, self.keys = self.number(_LONG), self.number(_LONG)

    @property
    def header(self) -> bytes:
        return bytes(self._data[: self._at])

    def take(self, size: int) -> bytearray:
        self._at += size
        if self._at > MOST_BYTES:
            raise ValueError(f"its header is over the limit of {MOST_BYTES >> 20} MiB")
        while len(self._data) < self._at:
            if (chunk := next(self._chunks, None)) is None:
                raise ValueError("it is cut short")
            self._data += chunk
        return self._data[self._at - size : self._at]

    def number(self, kind: struct.Struct) -> int:
        return int(kind.unpack(self.take(kind.size))[0])

    def text(self) -> bytearray:
        return self.take(self.number(_LONG))

    def pair(self) -> tuple[bytearray, bytearray]:
        """A key, and its value or the last of them."""
        key, kind, count, value = self.text(), self.number(_SHORT), 1, bytearray()
        if kind == _ARRAY:
            kind, count = self.number(_SHORT), self.number(_LONG)
        if kind in _WIDTHS:
            return key, self.take(count * _WIDTHS[kind])
        if kind != _STRING:
            raise ValueError("its header holds a value of an unknown type")
        for _ in range(count):
            value = self.text()
        return key, value


def read_header(chunks: Iterator[bytes]) -> bytes:
    """Raises `ValueError`."""
    walk = _Walk(chunks)
    for _ in range(walk.keys):
        walk.pair()
    for _ in range(walk.tensors):
        walk.text()
        # Its dimensions, its type and its offset.
        walk.take(8 * walk.number(_SHORT) + 12)
    return walk.header


def architecture_of(path: Path) -> str:
    """Empty if the file does not say."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        walk = _Walk(iter(partial(file.read, 4096), b""))
        for key, value in (walk.pair() for _ in range(walk.keys)):
            if key == b"general.architecture":
                return value.decode()
    return ""
