"""The names of the disk tier's files, which tell the model and the owner without being opened."""

import hashlib
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# An entry's tokens, and one block of cells that several entries may share.
SUFFIX, BLOCK_SUFFIX = ".kv", ".cells"
PARTIAL_SUFFIX = ".partial"
AUDIT_SUFFIX = ".audit"
_CHAT_SUFFIXES = (SUFFIX, BLOCK_SUFFIX, PARTIAL_SUFFIX)
_ALL_SUFFIXES = (*_CHAT_SUFFIXES, AUDIT_SUFFIX)
KEPT_DAYS = 7


def _tag(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:16]


def new_path(folder: Path, fingerprint: str, owner: str, suffix: str) -> Path:
    return folder / f"{fingerprint}-{_tag(owner)}-{uuid.uuid4().hex}{suffix}"


def has_expired(last_used: int) -> bool:
    """`last_used` is in nanoseconds since the epoch."""
    return time.time_ns() - last_used > KEPT_DAYS * 86_400 * 10**9


def _files(folder: Path, suffixes: Iterable[str], stem: str = "*") -> list[Path]:
    return [file for suffix in suffixes for file in folder.glob(stem + suffix)]


def delete_owned(folder: Path, owner: str | None) -> None:
    """Of every model, loaded or not. With no owner, everyone's."""
    for file in _files(folder, _CHAT_SUFFIXES, "*" if owner is None else f"*-{_tag(owner)}-*"):
        file.unlink(missing_ok=True)


def delete_expired(folder: Path) -> None:
    """Of every model. A block has the time of the latest entry that it is in."""
    for file in _files(folder, _CHAT_SUFFIXES):
        with suppress(OSError):
            if has_expired(file.stat().st_mtime_ns):
                file.unlink()


def folder_size(folder: Path) -> int:
    size = 0
    for file in _files(folder, _ALL_SUFFIXES):
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    return size


def clear_folder(folder: Path) -> None:
    """Deletes the cache's files, and no others."""
    for file in _files(folder, _ALL_SUFFIXES):
        file.unlink(missing_ok=True)
