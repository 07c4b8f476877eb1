"""File names that are safe on every system."""

import hashlib
import re
import unicodedata
from functools import lru_cache

import regex

_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)\d")
_MOST_CHARACTERS = 48
# In many scripts vowels are marks, and two names may differ in nothing else.
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")


def folded_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def safe_stem(name: str, words: list[str]) -> str:
    stem = "-".join(words)
    if not stem or len(stem) > _MOST_CHARACTERS or _WINDOWS_DEVICES.fullmatch(stem):
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
        return f"{stem[: _MOST_CHARACTERS - 7].rstrip('-')}-{digest}".lstrip("-")
    return stem


@lru_cache(maxsize=8192)
def file_stem(name: str) -> str:
    return safe_stem(name, _WORD.findall(folded_name(name)))


def referenced_stem(name: str) -> str:
    """A file may name another with its suffix or without."""
    return file_stem(name.removesuffix(".toml").removesuffix(".json"))
