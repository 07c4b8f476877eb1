"""Finds the GGUFs on this machine, in the user's folders and in the hub's cache."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

from tapster.native.loading.split_files import parts_of
from tapster.proxy.models.files import gguf_header, gguf_names

Kind = Literal["chat", "embedding", "projector"]

# LM Studio keeps each model under its publisher and its repo, and a split one a level lower.
_DEPTH = 4
_MOST_FOLDERS = 2000


@dataclass(frozen=True)
class Shelved:
    path: Path
    name: str
    kind: Kind
    size: int
    # Its repo and its name there, if it is in the hub's cache.
    origin: tuple[str, str] | None = None

    @property
    def id(self) -> str:
        return id_of(self.path)

    @property
    def place(self) -> str:
        return self.origin[0] if self.origin else str(self.path.parent)


def id_of(path: Path | str) -> str:
    """Stands for a path in addresses and forms, which never name one."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _folders(top: Path) -> Iterator[tuple[Path, list[str]]]:
    for folder, inner, files in os.walk(top, followlinks=True):
        is_deep = len(Path(folder).parts) - len(top.parts) >= _DEPTH
        inner[:] = [] if is_deep else sorted(name for name in inner if not name.startswith("."))
        yield Path(folder), files


def _kind(path: Path) -> Kind:
    architecture = gguf_header.architecture_of(path)
    if architecture == "clip" or "mmproj" in path.name.lower():
        return "projector"
    embeds = "bert" in architecture or "embed" in f"{architecture} {path.name}".lower()
    return "embedding" if embeds else "chat"


def shelved(path: Path) -> Shelved | None:
    """None if a part of it is missing."""
    with suppress(OSError):
        size = sum(path.with_name(part).stat().st_size for part in parts_of(path.name))
        return Shelved(path, gguf_names.model_name(path.name), _kind(path), size, _origin(path))
    return None


def _origin(path: Path) -> tuple[str, str] | None:
    for snapshot in path.parents[:-2]:
        repo = snapshot.parents[1].name
        if snapshot.parent.name == "snapshots" and repo.startswith("models--"):
            name = repo.removeprefix("models--").replace("--", "/", 1)
            return name, path.relative_to(snapshot).as_posix()
    return None


def _paths_in(top: Path) -> Iterator[Path]:
    for folder, files in islice(_folders(top), _MOST_FOLDERS):
        names = [*gguf_names.list_models(files), *gguf_names.list_projectors(files)]
        yield from (folder / name for name in names)


def scan(folders: Iterable[Path], files: Iterable[Path] = ()) -> list[Shelved]:
    """Each file once, by a name of its own. `files` keep their paths and their plain names."""
    # Imported late, so that a server whose models are never listed does not hold it.
    from huggingface_hub import constants

    snapshots = sorted(Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*"))
    paths = [*files, *(path for top in (*folders, *snapshots) for path in _paths_in(top))]
    found, seen, names = [], set(), Counter[str]()
    for model in filter(None, map(shelved, paths)):
        if (real := os.path.realpath(model.path)) not in seen:
            seen.add(real)
            names[model.name.casefold()] += 1
            count = names[model.name.casefold()]
            found.append(replace(model, name=f"{model.name} ({count})") if count > 1 else model)
    return sorted(found, key=lambda model: model.name.casefold())
