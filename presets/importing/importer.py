"""Recognises a file, checks it with the reader that will serve it, and stores it."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from tapster.native.errors import RequestError
from tapster.presets.fields.forms import Json
from tapster.presets.files.cards import card_kind, read_card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library
from tapster.presets.files.lorebooks import LoreEntry, Position, is_lorebook, read_lorebook
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Format, read_sampling
from tapster.presets.files.shelf import explain
from tapster.presets.importing import tavern
from tapster.presets.importing.containers import MOST_FILE_BYTES, Unpacked, unpack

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


def import_file(path: Path, library: Library, *, name: str = "", replace: bool = False) -> Imported:
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MOST_FILE_BYTES >> 20} MiB")
        imported = _recognise(unpack(path.read_bytes()), name, path.stem)
        _store(imported, library.folder, replace=replace)
    except (OSError, ValueError, RecursionError, RequestError) as error:
        raise BadFile(path, explain(error)) from error
    return imported


def _recognise(unpacked: Unpacked, name: str, file_name: str) -> Imported:
    document = unpacked.document
    if is_lorebook(document):
        entries, stem = read_lorebook(document), file_stem(name or file_name)
        what = f"a lorebook with {len(entries)} active entries"
        return Imported(what, {f"lorebooks/{stem}.json": _json(document)}, _idle_lore(entries))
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
    files = {f"cards/{stem}.json": _json(unpacked.document)}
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


def _json(document: Json) -> bytes:
    return json.dumps(document, ensure_ascii=False, indent=2).encode(errors="replace") + b"\n"


def _toml(table: Json) -> bytes:
    return tomlkit.dumps(table).encode(errors="replace")


def _target(folder: Path, place: str) -> Path:
    """A file that the user named "Maren.toml" is the same as our "maren.toml"."""
    wanted = folder / place
    alike = (
        path
        for path in wanted.parent.glob("*")
        if (file_stem(path.stem), path.suffix.lower()) == (wanted.stem, wanted.suffix)
    )
    return max(alike, default=wanted)


def _store(imported: Imported, folder: Path, *, replace: bool) -> None:
    for place, data in imported.files.items():
        target = _target(folder, place)
        if not replace and target.exists() and target.read_bytes() != data:
            raise ValueError(
                f"{target} exists and differs. Add --force to replace it, or --name NAME"
            )
    absent = {
        place: data
        for place, data in imported.starter.items()
        if not _target(folder, place).exists()
    }
    imported.files |= absent
    for place, data in imported.files.items():
        target = _target(folder, place)
        target.parent.mkdir(parents=True, exist_ok=True)
        # A running server must never see half a file.
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            Path(scratch, "new").write_bytes(data)
            os.replace(Path(scratch, "new"), target)
