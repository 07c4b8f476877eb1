"""The files of one kind, read again when they change."""

import json
import os
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from tapster.native.warn_once import warn_once
from tapster.presets.files.errors import BadFile
from tapster.presets.files.names import file_stem

Item = TypeVar("Item")
_PARSERS: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".json": json.loads}


@dataclass(frozen=True)
class _Read(Generic[Item]):
    stamp: tuple[Path, int, int]
    item: Item | None
    problem: str | None


def explain(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8. Save it as UTF-8."
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, problem['loc']))}: {message}".removeprefix(": ")


class FileSet(Generic[Item]):
    """A file in a later folder hides one of the same name in an earlier."""

    def __init__(self, folders: list[Path], suffix: str, read: Callable[[Any], Item]) -> None:
        self._folders, self._suffix, self._read_document = folders, suffix, read
        self._known: dict[str, _Read[Item]] = {}

    def paths(self) -> dict[str, Path]:
        found = {}
        for folder in self._folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                for name in sorted(os.listdir(folder)):
                    stem, suffix = os.path.splitext(name)
                    if suffix.lower() == self._suffix and not stem.startswith("."):
                        found[file_stem(stem)] = folder / name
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
        earlier, stamp = self._known.get(key), (path, 0, 0)
        try:
            status = path.stat()
            stamp = path, status.st_mtime_ns, status.st_size
            if earlier and earlier.stamp == stamp:
                return earlier
            document = _PARSERS[self._suffix](path.read_text(encoding="utf-8-sig"))
            self._known[key] = _Read(stamp, self._read_document(document), None)
        except (OSError, ValueError, RecursionError) as error:
            self._known[key] = _Read(stamp, earlier.item if earlier else None, explain(error))
            kept = (
                "The last good version keeps serving." if self._known[key].item else "It is unused."
            )
            warn_once(f"{path}: {explain(error).rstrip('.')}. {kept}")
        return self._known[key]
