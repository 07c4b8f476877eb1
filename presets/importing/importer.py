"""Recognises a file, checks it with the reader that will serve it, and stores it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import tomlkit

from tapster.native.errors import RequestError
from tapster.presets.files.cards import card_kind, read_card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import explain
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library
from tapster.presets.files.lorebooks import LoreEntry, Position, is_lorebook, read_lorebook
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Format, read_sampling
from tapster.presets.files.writing import as_json, target_of, write_files
from tapster.presets.importing import tavern
from tapster.presets.importing.containers import MOST_FILE_BYTES, Unpacked, unpack
from tapster.presets.settings.forms import Json

_SAMPLER_KEYS = {"temp", "temperature", "top_k", "top_p", "rep_pen", "repetition_penalty", "min_p"}
_UNKNOWN = "it is no card, lorebook, or sampler, instruct or context preset"


@dataclass
class Imported:
    what: str
    # By their places in the data folder.
    files: dict[str, bytes]
    no_effect: list[str] = field(default_factory=list)
    # Written only where there is none, since users edit it.
    starter: dict[str, bytes] = field(default_factory=dict)


class AlreadyStored(ValueError):
    pass


def import_file(path: Path, library: Library, *, name: str = "", replace: bool = False) -> Imported:
    try:
        with path.open("rb") as file:
            return import_stream(file, path, library, name=name, replace=replace)
    except AlreadyStored as error:
        raise BadFile(path, f"{error} Add --force to replace it, or --name NAME") from error
    except OSError as error:
        raise BadFile(path, error) from error


def import_stream(
    file: BinaryIO, path: Path, library: Library, *, name: str = "", replace: bool = False
) -> Imported:
    """`path` only names the file. Raises `AlreadyStored` or `BadFile`."""
    try:
        if file.seek(0, os.SEEK_END) > MOST_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MOST_FILE_BYTES >> 20} MiB")
        file.seek(0)
        imported = _recognise(unpack(file.read()), name, path.stem)
        _store(imported, library.folder, replace=replace)
    except AlreadyStored:
        raise
    except (OSError, ValueError, RecursionError, RequestError) as error:
        raise BadFile(path, explain(error)) from error
    return imported


def _recognise(unpacked: Unpacked, name: str, file_name: str) -> Imported:
    document = unpacked.document
    if is_lorebook(document):
        entries, stem = read_lorebook(document), file_stem(name or file_name)
        what = f"a lorebook with {len(entries)} active entries"
        return Imported(what, {f"lorebooks/{stem}.json": as_json(document)}, _idle_lore(entries))
    preset = {key.strip().lower(): value for key, value in document.items() if value is not None}
    stem = file_stem(name or str(preset.get("name") or file_name))
    if "input_sequence" in preset or "output_sequence" in preset:
        return _format("a SillyTavern instruct template", tavern.instruct(preset), stem)
    if "story_string" in preset:
        return _format(
            "a SillyTavern context template",
            tavern.context(preset),
            stem if name else f"{stem}-context",
        )
    if kind := card_kind(document):
        return _card(unpacked, kind, name)
    if len(_SAMPLER_KEYS & preset.keys()) > 1:
        converted = tavern.sampler(preset)
        read_sampling(converted.table)
        source = "a SillyTavern" if "temp" in preset else "a simple-proxy or Kobold"
        files = {f"samplers/{stem}.toml": _toml(converted.table)}
        return Imported(f"{source} sampler preset", files, converted.no_effect)
    raise ValueError(_UNKNOWN)


def _format(what: str, converted: tavern.Converted, stem: str) -> Imported:
    Format.model_validate(converted.table)
    return Imported(what, {f"formats/{stem}.toml": _toml(converted.table)}, converted.no_effect)


def _card(unpacked: Unpacked, kind: str, name: str) -> Imported:
    card = read_card(unpacked.document)
    stem = file_stem(name or card.name)
    if stem in (DEFAULT, SIMPLE_PROXY):
        stem += "-character"
    # Stored as it came, so that fields we do not know survive.
    files = {f"cards/{stem}.json": as_json(unpacked.document)}
    if unpacked.portrait:
        files[f"cards/{stem}.png"] = unpacked.portrait
    starter = {f"characters/{stem}.toml": _toml({"name": card.name, "card": stem})}
    lore = f" with {len(card.lore)} lore entries" if card.lore else ""
    what = f"a {kind} card ({unpacked.container}) of {card.name!r}{lore}"
    return Imported(what, files, _idle_lore(card.lore), starter)


def _idle_lore(entries: tuple[LoreEntry, ...]) -> list[str]:
    used = {
        "cooldown": any(entry.cooldown for entry in entries),
        "vectorized": any(entry.vectorized for entry in entries),
        "outlet positions": any(entry.position == Position.OUTLET for entry in entries),
    }
    return [name for name, is_used in used.items() if is_used]


def _toml(table: Json) -> bytes:
    return tomlkit.dumps(table).encode(errors="replace")


def _store(imported: Imported, folder: Path, *, replace: bool) -> None:
    for place, data in imported.files.items():
        target = target_of(folder, place)
        if not replace and target.exists() and target.read_bytes() != data:
            raise AlreadyStored(f"{target} exists and differs.")
    imported.files |= {
        place: data
        for place, data in imported.starter.items()
        if not target_of(folder, place).exists()
    }
    write_files(folder, imported.files)
