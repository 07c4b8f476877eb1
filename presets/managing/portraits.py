"""Portraits, at the sizes in which they are stored and shown."""

from functools import lru_cache
from pathlib import Path

from tapster.native.errors import RequestError
from tapster.presets.importing import pictures


def as_portrait(raw: bytes) -> bytes:
    try:
        return pictures.as_portrait(raw)
    except ValueError as error:
        raise RequestError(f"The character was not saved: {error}.") from error


def tile(path: Path, width: int = 400) -> bytes:
    """As WebP."""
    try:
        return _tile(path, path.stat().st_mtime_ns, width)
    except (OSError, ValueError) as error:
        raise RequestError(f"{path.name} cannot be shown: {error}.") from error


@lru_cache(maxsize=256)
def _tile(path: Path, _changed: int, width: int) -> bytes:
    return pictures.as_tile(path.read_bytes(), width)
