"""Compares lines by their words."""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

from rapidfuzz.distance import Indel

# A time of day is one word, and so is each letter of a script that has no spaces.
_WORD = re.compile(r"\d\d?:\d\d(?::\d\d)?(?:\s?[AP]M)?|[\u0e00-\u0eff\u3040-\u9fff]|\w+|[^\w\s]")
_NO_LETTERS = re.compile(r"[\W_]+")
_SKETCH_SIZE = 16

Words = tuple[str, ...]


class Rewording(NamedTuple):
    old: Words
    new: Words
    # Stands for the words around it, and so is the same each time that a macro changes.
    slot: int


def key_of(text: str) -> int:
    """The same in every process, since the disk cache stores it."""
    raw = text.strip().encode(errors="replace")
    return len(raw) << 32 | crc32(raw)


def letters(text: str) -> str:
    return _NO_LETTERS.sub("", text)


def words_of(text: str) -> Words:
    return tuple(_WORD.findall(text))


def phrases(text: str) -> frozenset[int]:
    """A short hash of each two words in a row."""
    words = ["", *(word for word in words_of(text.casefold()) if word[0].isalnum()), ""]
    return frozenset(crc32(f"{a} {b}".encode(errors="replace")) >> 16 for a, b in pairwise(words))


def sketch(text: str) -> tuple[int, ...]:
    """Enough of its phrases to know a line again, and too few to spell it."""
    return tuple(sorted(phrases(text))[:_SKETCH_SIZE])


def likeness(first: Collection[int], second: frozenset[int]) -> float:
    """The share of the shorter line's phrases that the other has too."""
    return len(second.intersection(first)) / min(len(first), len(second))


def rewordings(old_text: str, new_text: str) -> list[Rewording]:
    old, new = words_of(old_text), words_of(new_text)
    return [
        Rewording(
            old[a:b], new[c:d], key_of(" ".join((*old[max(0, a - 2) : a], "|", *old[b : b + 1])))
        )
        for a, b, c, d in _differences(old, new)
    ]


def _differences(old: Words, new: Words) -> Iterator[tuple[int, int, int, int]]:
    a = c = 0
    for block in Indel.editops(old, new).as_matching_blocks():
        if (a, c) != (block.a, block.b):
            yield a, block.a, c, block.b
        a, c = block.a + block.size, block.b + block.size
