"""Writes files into the data folder."""

import json
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from tapster.native.errors import RequestError
from tapster.native.replacing import move_into_place
from tapster.presets.files.file_set import explain
from tapster.presets.files.library import Library
from tapster.presets.files.names import file_stem
from tapster.presets.settings.forms import Json


@contextmanager
def changing(library: Library, failure: str) -> Iterator[None]:
    """One change at a time. `failure` starts the sentence that says what went wrong."""
    try:
        with library.lock:
            yield
    except (OSError, ValueError, RecursionError) as error:
        raise RequestError(f"{failure}: {explain(error).rstrip('.')}.") from error


def free_stem(name: str, taken: Container[str]) -> str:
    stems = (file_stem(f"{name} {n}" if n > 1 else name) for n in count(1))
    return next(stem for stem in stems if stem not in taken)


def as_json(document: Json) -> bytes:
    return json.dumps(document, ensure_ascii=False, indent=2).encode(errors="replace") + b"\n"


def target_of(folder: Path, place: str) -> Path:
    """A file that the user named "Maren.toml" is the same as our "maren.toml"."""
    wanted = folder / place
    alike = (
        path
        for path in wanted.parent.glob("*")
        if (file_stem(path.stem), path.suffix.lower()) == (wanted.stem, wanted.suffix)
    )
    return max(alike, default=wanted)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """All are written before any is put in place: a full disk or a reader never meets half."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as scratches:
        moves = []
        for place, data in files.items():
            target = target_of(folder, place)
            target.parent.mkdir(exist_ok=True)
            new = Path(
                scratches.enter_context(tempfile.TemporaryDirectory(dir=target.parent)), "new"
            )
            new.write_bytes(data)
            moves.append((new, target))
        for new, target in moves:
            move_into_place(new, target)
