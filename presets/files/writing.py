"""Writes files into the data folder."""

import json
import os
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping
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


def _targets(folder: Path, places: Iterable[str]) -> dict[str, Path]:
    """A file that the user named "Maren.toml" is the same as our "maren.toml"."""
    stored = {}
    for kind in {place.partition("/")[0] for place in places}:
        for name in sorted(os.listdir(folder / kind)) if (folder / kind).is_dir() else ():
            stem, suffix = os.path.splitext(name)
            stored[f"{kind}/{file_stem(stem)}{suffix.lower()}"] = f"{kind}/{name}"
    return {place: folder / stored.get(place, place) for place in places}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """All are written before any is put in place: a full disk or a reader never meets half."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        moves, scratches = [], dict[Path, Path]()
        for place, target in _targets(folder, files).items():
            if target.parent not in scratches:
                target.parent.mkdir(exist_ok=True)
                scratch = tempfile.TemporaryDirectory(prefix=".", dir=target.parent)
                scratches[target.parent] = Path(cleanup.enter_context(scratch))
            new = scratches[target.parent] / target.name
            new.write_bytes(files[place])
            moves.append((new, target))
        for new, target in moves:
            move_into_place(new, target)
