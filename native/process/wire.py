"""What the two processes say to each other: pickles, each behind its length."""

import pickle
import struct
from typing import Any, NamedTuple

LENGTH = struct.Struct("<Q")


class Note(NamedTuple):
    """To the child a method and its arguments; from it a kind of news and its value."""

    kind: str
    # Ties an answer to its call. A reply's events each carry their call's number.
    number: int
    value: Any


def pack(kind: str, number: int, value: object) -> bytes:
    data = pickle.dumps((kind, number, value), pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def unpack(data: bytes) -> Note:
    return Note(*pickle.loads(data))
