"""Resolve FILE, FOLDER[:QUANT] or OWNER/REPO[:QUANT] to a GGUF on disk."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from tapster.native.errors import StartupError
from tapster.native.loading.split_files import parts_of
from tapster.presets.files.schema import nearest
from tapster.proxy.models.files import conversions, gguf_names

REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin")


@dataclass(frozen=True)
class ModelFile:
    path: Path
    name: str
    # Where a GGUF was downloaded from.
    repo: str | None = field(default=None, compare=False)


def locate_model(name: str, models_dir: Path) -> ModelFile:
    """Download and convert if need be. Converted models are kept in `models_dir`."""
    try:
        return _locate(name, models_dir)
    except OSError as error:
        raise StartupError(
            f"Could not read the model {name}: {error}. Check the path and its permissions."
        ) from error


def _locate(name: str, models_dir: Path) -> ModelFile:
    if not name.strip():
        raise StartupError("The model's name is empty. Give a GGUF file, a folder or OWNER/REPO.")
    source, quant = (name, None) if os.path.exists(_expand(name)) else _split_quant(name)
    path = _expand(source)
    if os.path.isdir(path):
        return _from_folder(path, quant, models_dir)
    if os.path.isfile(path):
        if quant is not None:
            raise StartupError(f"{source} is a single file. Leave out :{quant}.")
        return _from_file(path)
    if REPO.fullmatch(source) and not source.lower().endswith(_FILE_SUFFIXES):
        return _from_repo(source, quant, models_dir)
    raise StartupError(
        f"{source}: no such file or folder. Give the path of a GGUF file or of a folder, "
        "or a Hugging Face repo as OWNER/REPO[:QUANT]."
    )


def _expand(name: str) -> Path:
    # Links stay unresolved: llama.cpp finds a split model's other parts by the first's name.
    return Path(os.path.expanduser(name)).absolute()


def _split_quant(name: str) -> tuple[str, str | None]:
    source, _, quant = name.rpartition(":")
    is_drive = len(source) == 1 and source.isalpha()
    if not source or is_drive or quant.startswith(("/", "\\")):
        return name, None
    return source, quant or None


def _from_file(path: Path) -> ModelFile:
    gguf_names.refuse_pieces([path.name], str(path))
    parts = [path.with_name(part) for part in parts_of(path.name)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise StartupError(
            f"The model has {len(parts)} parts, but {path.parent} lacks {', '.join(missing)}. "
            "Put all of its parts in that folder."
        )
    for part in parts:
        _require_gguf(part)
    return ModelFile(parts[0], gguf_names.model_name(path.name))


def _require_gguf(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return
    remedies = {
        ".gguf": "Its download may have failed: delete it and download it again.",
        ".safetensors": "To have it converted, name its folder instead.",
    }
    remedy = remedies.get(path.suffix.lower(), "Instead, use a GGUF of the model.")
    raise StartupError(f"{path} is not a GGUF file. {remedy}")


def _files_in(folder: Path) -> list[str]:
    # One level down as well, where a split quant is usually kept.
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


def has_several_models(folder: Path) -> bool:
    models = gguf_names.list_models(_files_in(folder))
    return bool(models) and not gguf_names.are_one_model(models)


def _from_folder(folder: Path, quant: str | None, models_dir: Path) -> ModelFile:
    files = _files_in(folder)
    if models := gguf_names.list_models(files):
        if quant is None and has_several_models(folder):
            raise gguf_names.ask_to_choose(f"{folder} has several models", models, str(folder))
        return _from_file(folder / gguf_names.choose_model(models, quant, str(folder)))
    conversions.require_checkpoint(str(folder), files, quant)
    origin = folder.resolve()
    gguf = conversions.converted_gguf(folder, origin.name, str(origin), models_dir)
    return ModelFile(gguf, origin.name)


def _from_repo(repo: str, quant: str | None, models_dir: Path) -> ModelFile:
    # Imported late, so that a server with a local model does not hold the hub's client.
    from tapster.proxy.models.files import hub

    owner, _, name = repo.partition("/")
    if quant is None and os.path.isdir(owner) and not hub.find_downloaded(repo, quant):
        # The name of a private file should not go to the hub for a slip of the hand.
        raise StartupError(
            f"The folder {owner} has no {name}.{nearest(name, os.listdir(owner))} For the repo of "
            f"that name on Hugging Face, start elsewhere or add a quant, as in {repo}:Q4_K_M."
        )
    path = hub.fetch(repo, quant)
    if path.is_file():
        return replace(_from_file(path), repo=repo)
    return ModelFile(conversions.converted_gguf(path, name, repo, models_dir), name)
