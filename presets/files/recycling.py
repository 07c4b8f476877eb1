"""What was deleted or replaced, kept for a month so that the step can be undone."""

import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from tapster.presets.files.keepsakes import Keepsake
from tapster.presets.files.library import Library

KEPT_DAYS = 30
_FOLDER, _LABEL = "deleted", "label.json"
Fate = Literal["deleted", "replaced"]


@dataclass(frozen=True)
class Recycled:
    id: str
    fate: Fate
    time: float
    # Its files are read only by `take`.
    kept: Keepsake


_RECYCLED = TypeAdapter(Recycled)


def _folder(library: Library, id: str) -> Path:
    if not re.fullmatch(r"[0-9]+", id):
        raise ValueError("there is nothing of that name to undo")
    return library.folder / _FOLDER / id


def keep(library: Library, kept: Keepsake, fate: Fate) -> str:
    """Call it before the step. Gives the id by which that is undone."""
    number = time.time_ns()
    while (folder := _folder(library, str(number))).exists():
        number += 1
    folder.mkdir(parents=True)
    for name, data in kept.files.items():
        (folder / name).write_bytes(data)
    label = Recycled(folder.name, fate, time.time(), replace(kept, files={}))
    (folder / _LABEL).write_bytes(_RECYCLED.dump_json(label))
    return folder.name


def listed(library: Library) -> list[Recycled]:
    """The latest first. What is older than a month goes now."""
    found = []
    for label in (library.folder / _FOLDER).glob(f"*/{_LABEL}"):
        with suppress(OSError, ValueError):
            item = _RECYCLED.validate_json(label.read_bytes())
            if time.time() - item.time > KEPT_DAYS * 24 * 3600:
                discard(library, item.id)
            else:
                found.append(item)
    return sorted(found, key=lambda item: -int(item.id))


def take(library: Library, id: str) -> Recycled:
    folder = _folder(library, id)
    if not (folder / _LABEL).is_file():
        raise ValueError("it has been undone already, or deleted for good")
    item = _RECYCLED.validate_json((folder / _LABEL).read_bytes())
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.name != _LABEL}
    return replace(item, kept=replace(item.kept, files=files))


def discard(library: Library, id: str) -> None:
    shutil.rmtree(_folder(library, id), ignore_errors=True)
