"""The files of one kind, read again when they change."""

import json
import os
import re
import time
import tomllib
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from tapster.native.warn_once import warn_once
from tapster.presets.files.errors import BadFile
from tapster.presets.files.names import file_stem, referenced_stem

Item = TypeVar("Item")
_PARSERS: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".json": json.loads}


@dataclass(frozen=True)
class _Read(Generic[Item]):
    stamp: tuple[Path, int, int, int]
    item: Item | None
    problem: str | None


# How pydantic words a problem, and how a user would.
_PLAIN_WORDS = {
    "Value error, ": "",
    "Input should be less than or equal to": "must be at most",
    "Input should be greater than or equal to": "must be at least",
    "Input should be a valid integer": "must be a whole number",
    "Input should be a valid number": "must be a number",
    "Input should be a valid boolean": "must be true or false",
    "Input should be a valid string": "must be text",
    "Input should be": "must be",
}
# A file of this suffix hides a shipped one of its name.
DELETED = ".deleted"
_SWEPT_AT_ONCE = 50


def plainly(message: str) -> str:
    for theirs, ours in _PLAIN_WORDS.items():
        message = message.replace(theirs, ours)
    return re.sub(r", (unable to|got a) .*", "", message)


def explain(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8. Save it as UTF-8."
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if not isinstance(error, ValidationError):
        return plainly(str(error))
    problem = error.errors()[0]
    message = plainly(problem["msg"])
    return f"{'.'.join(map(str, problem['loc']))}: {message}".removeprefix(": ")


@dataclass(frozen=True)
class _Listing:
    # Of each folder. None if one changed so lately that its clock may not show the next change.
    stamps: tuple[int, ...] | None
    names: tuple[list[str], ...]
    paths: dict[str, Path]


def _changed_at(folder: Path) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):
        return folder.stat().st_mtime_ns
    return 0


def _is_settled(stamp: int) -> bool:
    """Some file systems keep only whole seconds, and the others a tick of the system's clock."""
    tick = 2 * 10**9 if stamp % 10**9 == 0 else 25 * 10**6
    return abs(time.time_ns() - stamp) > tick


class FileSet(Generic[Item]):
    """A file in a later folder hides one of the same name in an earlier."""

    def __init__(self, folders: list[Path], suffix: str, read: Callable[[Any], Item]) -> None:
        self._folders, self._suffix, self._read_document = folders, suffix, read
        self._known: dict[str, _Read[Item]] = {}
        self._listing = _Listing(None, (), {})
        # It grows whenever a file is seen to come, go or change.
        self.version = self._turn = 0
        self._is_swept = False

    def paths(self) -> Mapping[str, Path]:
        stamps, earlier = tuple(map(_changed_at, self._folders)), self._listing
        if stamps == earlier.stamps:
            return earlier.paths
        is_settled = all(map(_is_settled, stamps))
        names = tuple(
            sorted(os.listdir(folder)) if stamp and folder.is_dir() else []
            for folder, stamp in zip(self._folders, stamps, strict=True)
        )
        found = earlier.paths if names == earlier.names else self._paths_of(names)
        self._listing, self._is_swept = (
            _Listing(stamps if is_settled else None, names, found),
            False,
        )
        self.version += found is not earlier.paths
        # A later file of the same name is another, and must not get this one's last good version.
        for stem in self._known.keys() - found.keys():
            self._known.pop(stem, None)
        return found

    def _paths_of(self, listed: tuple[list[str], ...]) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder, names in zip(self._folders, listed, strict=True):
            for name in names:
                if name.endswith(DELETED):
                    found.pop(name.removesuffix(DELETED), None)
            for name in names:
                stem, suffix = os.path.splitext(name)
                if suffix.lower() == self._suffix and not name.startswith("."):
                    found[file_stem(stem)] = folder / name
        return found

    def sweep(self, *, is_whole: bool = False) -> None:
        """Looks for changes. One that leaves the folder as it is, is looked for in turns."""
        paths = list(self.paths().values())
        if self._is_swept and not is_whole and len(paths) > _SWEPT_AT_ONCE:
            self._turn = self._turn + _SWEPT_AT_ONCE if self._turn < len(paths) else 0
            paths = paths[self._turn :][:_SWEPT_AT_ONCE]
        listing = self._listing
        for path in paths:
            self._refresh(path)
        self._is_swept = listing is self._listing

    def as_swept(self, stem: str) -> Item | None:
        """With no look at the disk."""
        known = self._known.get(stem)
        return known.item if known else None

    def read(self, path: Path) -> Item:
        """The last good version. Raises `BadFile` only if there never was one."""
        latest = self._refresh(path)
        if latest.item is None:
            raise BadFile(path, latest.problem)
        return latest.item

    def problem(self, path: Path) -> str | None:
        return self._refresh(path).problem

    def _refresh(self, path: Path) -> _Read[Item]:
        key = file_stem(path.stem)
        earlier, stamp = self._known.get(key), (path, 0, 0, 0)
        try:
            status = path.stat()
            stamp = path, status.st_mtime_ns, status.st_size, status.st_ino
            if earlier and earlier.stamp == stamp:
                return earlier
            document = _PARSERS[self._suffix](path.read_text(encoding="utf-8-sig"))
            latest = _Read(stamp, self._read_document(document), None)
        except (OSError, ValueError, RecursionError) as error:
            latest = _Read(stamp, earlier.item if earlier else None, explain(error))
            kept = "The last good version keeps serving." if latest.item else "It is unused."
            warn_once(f"{path}: {explain(error).rstrip('.')}. {kept}")
        self._known[key] = latest
        self.version += latest != earlier
        return latest


def stem_among(stems: Container[str], name: str) -> str | None:
    """The file that a character's file means by this name."""
    return stem if (stem := referenced_stem(name)) in stems else None
