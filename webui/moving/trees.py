"""The files in a folder or a zip, by their places in it. None is read before it is asked for."""

import io
import os
import time
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from tapster.presets.importing.containers import MOST_FILE_BYTES, ZIP_ERRORS

MOST_FILES = 200_000
# Nothing that users bring shrinks so much. Without it, a small zip could fill the disk.
_MOST_INFLATION, _FREE_BYTES = 200, 2**28


@dataclass(frozen=True)
class Entry:
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    changed: float = 0

    def read(self) -> bytes:
        try:
            with self.open() as file:
                raw = file.read(MOST_FILE_BYTES + 1)
        except ZIP_ERRORS as error:
            raise ValueError(f"the zip is damaged or has a password ({error})") from error
        if len(raw) > MOST_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MOST_FILE_BYTES >> 20} MiB")
        return raw

    def as_file(self) -> io.BytesIO:
        return io.BytesIO(self.read())


Tree = dict[str, Entry]


def _opened(path: Path) -> IO[bytes]:
    return path.open("rb")


def _is_hidden(place: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in place.split("/"))


def _require_few(count: int) -> None:
    if count > MOST_FILES:
        raise ValueError(f"it holds over {MOST_FILES:,} files")


def of_zip(archive: zipfile.ZipFile) -> Tree:
    members, tree = [info for info in archive.infolist() if not info.is_dir()], {}
    _require_few(len(members))
    packed = sum(info.compress_size for info in members)
    if sum(info.file_size for info in members) > _FREE_BYTES + _MOST_INFLATION * packed:
        raise ValueError(f"it would unpack to over {_MOST_INFLATION} times its size")
    for info in members:
        place, changed = info.filename.replace("\\", "/"), 0.0
        with suppress(OverflowError, ValueError):
            changed = time.mktime((*info.date_time, 0, 0, -1))
        if not _is_hidden(place):
            tree[place] = Entry(partial(archive.open, info), changed)
    return tree


def of_file(path: Path) -> Entry:
    return Entry(partial(_opened, path))


def of_folder(folder: Path) -> Tree:
    """Of SillyTavern's own folder, only that of its user."""
    inner = (folder / "data/default-user", folder / "default-user")
    root, tree = next((path for path in inner if path.is_dir()), folder), {}
    for parent, _, names in os.walk(root):
        for path in (Path(parent, name) for name in names):
            if path.is_file() and not _is_hidden(place := path.relative_to(root).as_posix()):
                tree[place] = Entry(partial(_opened, path), path.stat().st_mtime)
        _require_few(len(tree))
    return tree


def below(tree: Tree, folder: str) -> Tree:
    start = folder and f"{folder}/"
    return {p.removeprefix(start): tree[p] for p in sorted(p for p in tree if p.startswith(start))}
