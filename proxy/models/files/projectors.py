"""Finds the projector (mmproj) that lets a model see pictures."""

import logging
import os
import re
from pathlib import Path

from tapster.native.errors import StartupError
from tapster.native.loading.split_files import PART
from tapster.native.settings import ProjectorFile
from tapster.proxy.config import ModelEntry
from tapster.proxy.models.files import conversions, gguf_names
from tapster.proxy.models.files.locate import ModelFile

log = logging.getLogger(__name__)

_FILE_IN_REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(.+\.gguf)", re.ASCII | re.IGNORECASE)


def locate_projector(entry: ModelEntry, model: ModelFile) -> ProjectorFile | None:
    if entry.mmproj:
        path: Path | None = _named(entry.mmproj)
    else:
        path = _found(model) if entry.mmproj_auto else None
    limits = entry.image_min_tokens, entry.image_max_tokens
    return ProjectorFile(path, bool(entry.mmproj), entry.mmproj_offload, *limits) if path else None


def _named(name: str) -> Path:
    path = Path(os.path.expanduser(name)).absolute()
    if not os.path.exists(path) and (in_repo := _FILE_IN_REPO.fullmatch(name)):
        from tapster.proxy.models.files import hub

        path = hub.fetch_files(in_repo[1], [in_repo[2]]) / in_repo[2]
    if not os.path.isfile(path):
        raise StartupError(
            f"--mmproj names {name}, which is no file. Give a path, or OWNER/REPO:FILE.gguf."
        )
    return path


def _found(model: ModelFile) -> Path | None:
    if (converted := conversions.projector_of(model.path)).is_file():
        return converted
    try:
        if model.repo:
            # Imported late, so that a server with a local model does not hold the hub's client.
            from tapster.proxy.models.files import hub

            return hub.fetch_projector(model.repo, model.path)
        return _beside(model.path)
    except (StartupError, OSError) as error:
        log.warning("The model runs without pictures, as its projector is out of reach. %s", error)
        return None


def _beside(model: Path) -> Path | None:
    # A split quant usually has a folder of its own, with the projector one level up.
    for folder in model.parents[: 2 if PART.search(model.name) else 1]:
        files = [path.name for path in folder.iterdir() if os.path.isfile(path)]
        if name := gguf_names.choose_projector([*files, model.name], model.name):
            return folder / name
    return None
