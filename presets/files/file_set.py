"""The files of one kind, read again when they change."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from tapster.native.warn_once import warn_once
from tapster.presets.files.errors import BadFile
from tapster.presets.files.names import file_stem, referenced_stem, stem_without_marks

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


class FileSet(Generic[Item]):
    """A file in a later folder hides one of the same name in an earlier."""

    def __init__(self, folders: list[Path], suffix: str, read: Callable[[Any], Item]) -> None:
        self._folders, self._suffix, self._read_document = folders, suffix, read
        self._known: dict[str, _Read[Item]] = {}

    def paths(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder in self._folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
                for name in names:
                    if name.endswith(DELETED):
                        found.pop(name.removesuffix(DELETED), None)
                for name in names:
                    stem, suffix = os.path.splitext(name)
                    if suffix.lower() == self._suffix:
                        found[file_stem(stem)] = folder / name
        # A later file of the same name is another, and must not get this one's last good version.
        for stem in set(self._known) - set(found):
            self._known.pop(stem, None)
        return found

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
        return latest


def stem_among(stems: Container[str], name: str) -> str | None:
    """The file that a character's file means by this name."""
    spellings = referenced_stem(name), stem_without_marks(name)
    return next((stem for stem in spellings if stem in stems), None)
