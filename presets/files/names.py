"""File names that are safe on every system."""

import hashlib
import re
import unicodedata
from functools import lru_cache

_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|(com|lpt)\d")
_MOST_CHARACTERS = 48


@lru_cache(maxsize=8192)
def file_stem(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    stem = "-".join(re.findall(r"[^\W_]+", folded))
    if not stem or len(stem) > _MOST_CHARACTERS or _WINDOWS_DEVICES.fullmatch(stem):
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
        return f"{stem[: _MOST_CHARACTERS - 7]}-{digest}".lstrip("-")
    return stem


def referenced_stem(name: str) -> str:
    """A file may name another with its suffix or without."""
    return file_stem(name.removesuffix(".toml").removesuffix(".json"))
