"""Recognises a file, checks it with the reader that will serve it, and stores it."""

import json
import os
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import tomlkit

from tapster.native.errors import RequestError
from tapster.native.settings import tidy_key
from tapster.presets.files.cards import card_kind
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import explain
from tapster.presets.files.lenient import folded
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.lorebooks import is_lorebook, read_lorebook
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Character, Format, read_sampling
from tapster.presets.files.writing import as_json, free_stem, write_files
from tapster.presets.importing import tavern
from tapster.presets.importing.card_import import idle_lore, import_card
from tapster.presets.importing.containers import MOST_FILE_BYTES, unpack
from tapster.presets.importing.outcome import AlreadyStored, Imported, IsAChat, OnClash
from tapster.presets.settings.aliases import NAMES
from tapster.presets.settings.forms import Json

_SAMPLER_KEYS = {"temp", "temperature", "top_k", "top_p", "rep_pen", "repetition_penalty", "min_p"}
_SECTIONS = ("instruct", "context", "sysprompt", "preset", "reasoning")
_UNKNOWN = "it is no card, lorebook, chat, sampler preset or template"
_UNREAD = {
    **dict.fromkeys((".yaml", ".yml"), "YAML cards"),
    ".byaf": "Backyard archives",
}


@dataclass(frozen=True)
class _Part:
    """One file to store, other than a card."""

    what: str
    kind: str
    stem: str
    data: bytes
    no_effect: list[str]


def import_file(
    path: Path, library: Library, *, name: str = "", replace: bool = False, keep_both: bool = False
) -> Imported:
    try:
        with path.open("rb") as file:
            return import_stream(
                file, path, library, name=name, replace=replace, keep_both=keep_both
            )
    except AlreadyStored as error:
        remedy = "Add --force to replace it, --keep-both, or --name NAME."
        raise BadFile(path, f"{error} {remedy}") from error
    except OSError as error:
        raise BadFile(path, error) from error


def import_stream(
    file: BinaryIO,
    path: Path,
    library: Library,
    *,
    name: str = "",
    replace: bool = False,
    keep_both: bool = False,
) -> Imported:
    """`path` only names the file. Raises `AlreadyStored`, `IsAChat` or another `BadFile`."""
    on_clash = OnClash.KEEP_BOTH if keep_both else OnClash.REPLACE if replace else OnClash.REFUSE
    try:
        raw = _read(file, path)
        if path.suffix.lower() == ".toml":
            with library.lock:
                return _store([_own_part(raw, path.stem)], library, on_clash, name)
        unpacked = unpack(raw)
        parts = _parts(unpacked.document, name, path.stem)
        with library.lock:
            if parts:
                return _store(parts, library, on_clash, name)
            if kind := card_kind(unpacked.document):
                return import_card(unpacked, kind, library, name, on_clash)
        raise ValueError(_UNKNOWN)
    except (AlreadyStored, IsAChat):
        raise
    except (OSError, ValueError, RecursionError, RequestError) as error:
        raise BadFile(path, explain(error)) from error


def _read(file: BinaryIO, path: Path) -> bytes:
    if unread := _UNREAD.get(path.suffix.lower()):
        raise ValueError(f"{unread} are not read. Import it into SillyTavern, and export a PNG")
    if file.seek(0, os.SEEK_END) > MOST_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MOST_FILE_BYTES >> 20} MiB")
    file.seek(0)
    first = {}
    with suppress(ValueError):
        first = folded(json.loads(file.readline(2**20)))
    file.seek(0)
    if (
        path.suffix.lower() == ".jsonl"
        or "mes" in first
        or {"username", "chatmetadata"} <= first.keys()
    ):
        raise IsAChat(path, "it is a chat")
    return file.read()


def _own_part(raw: bytes, file_name: str) -> _Part:
    """A format or a sampler preset that Tapster has exported."""
    table, stem = tomllib.loads(raw.decode("utf-8-sig")), file_stem(file_name)
    keys = set(map(tidy_key, table))
    if keys & Character.model_fields.keys() - Format.model_fields.keys() - set(NAMES):
        raise ValueError("it is a character's preset. Copy it into characters/ in the data folder")
    if keys & Format.model_fields.keys() - set(NAMES):
        Format.model_validate(table)
        return _Part("a format", "formats", stem, raw, [])
    read_sampling(table)
    return _Part("a sampler preset", "samplers", stem, raw, [])


def _tidy(document: Json) -> Json:
    return {key.strip().lower(): value for key, value in document.items() if value is not None}


def _parts(document: Json, name: str, file_name: str) -> list[_Part]:
    if is_lorebook(document):
        entries, stem = read_lorebook(document), file_stem(name or file_name)
        what = f"a lorebook with {len(entries)} active entries"
        return [_Part(what, "lorebooks", stem, as_json(document), idle_lore(entries))]
    top = _tidy(document)
    if not card_kind(document) and (parts := _preset_parts(top, name, file_name)):
        return parts
    sections = {
        key: _preset_parts(_tidy(top[key]), name, file_name)
        for key in _SECTIONS
        if isinstance(top.get(key), dict)
    }
    parts = [part for section in sections.values() for part in section]
    if parts:
        unread = [f"its unreadable {key} section" for key in sections if not sections[key]]
        parts[0].no_effect.extend(unread)
        if folded(top.get("srw")).get("value"):
            parts[0].no_effect.append("Start Reply With (use reply_prefix)")
    return parts


def _preset_parts(preset: Json, name: str, file_name: str) -> list[_Part]:
    title = name or str(preset.get("name") or file_name)

    def template(what: str, converted: tavern.Converted, ending: str) -> _Part:
        Format.model_validate(converted.table)
        stem, data = file_stem(f"{title}{ending}"), _toml(converted.table)
        return _Part(f"a SillyTavern {what}", "formats", stem, data, converted.no_effect)

    if preset.keys() & {"input_sequence", "output_sequence"}:
        parts = [template("instruct template", tavern.instruct(preset), "")]
        # An older instruct template holds the system prompt.
        if text := preset.get("system_prompt"):
            parts.append(
                template("system prompt", tavern.system_prompt({"content": text}), "-prompt")
            )
        return parts
    if "story_string" in preset:
        return [template("context template", tavern.context(preset), "-context")]
    if {"name", "content"} <= preset.keys() <= {"name", "content", "post_history", "extensions"}:
        return [template("system prompt", tavern.system_prompt(preset), "-prompt")]
    if {"prefix", "suffix", "separator"} <= preset.keys():
        return [template("reasoning template", tavern.reasoning(preset), "-reasoning")]
    if len(_SAMPLER_KEYS & preset.keys()) > 1:
        converted = tavern.sampler(preset)
        read_sampling(converted.table)
        is_taverns = preset.keys() & {"temp", "prompts"}
        what = f"a {'SillyTavern' if is_taverns else 'simple-proxy or Kobold'} sampler preset"
        return [
            _Part(what, "samplers", file_stem(title), _toml(converted.table), converted.no_effect)
        ]
    return []


def _toml(table: Json) -> bytes:
    return tomlkit.dumps(table).encode(errors="replace")


def _store(parts: list[_Part], library: Library, on_clash: OnClash, name: str) -> Imported:
    imported = Imported(" and ".join(part.what for part in parts))
    for part in parts:
        # --name is the very name to store one file under.
        stem = file_stem(name) if name and len(parts) == 1 else part.stem
        stem, note = _place(part, stem, library, on_clash, is_named=bool(name))
        imported.files[f"{part.kind}/{stem}.{'json' if part.kind == 'lorebooks' else 'toml'}"] = (
            part.data
        )
        imported.notes.append(note)
        imported.no_effect += part.no_effect
    write_files(library.folder, imported.files)
    return imported


def _place(
    part: _Part, stem: str, library: Library, on_clash: OnClash, *, is_named: bool
) -> tuple[str, str]:
    """The stem to store it under, and a sentence that says what that does."""
    paths, notice = library.file_sets[part.kind].paths(), ""
    if any((SHIPPED / part.kind).glob(f"{stem}.*")):
        if is_named:
            notice = " It takes the place of Tapster's own, for every character that uses that."
        else:
            notice = f" Tapster's own {stem} stays as it is."
            stem = f"{stem}-imported"
    stored = paths.get(stem)
    if stored and stored.read_bytes() == part.data:
        return stem, f"It was stored as {stem} already."
    if stored and not stored.is_relative_to(SHIPPED):
        if on_clash == OnClash.REFUSE:
            raise AlreadyStored(f"A different {stem} is among the {part.kind} already.")
        if on_clash == OnClash.REPLACE:
            return stem, f"It replaced {stem}, for every character that uses that."
        stem = free_stem(stem, paths)
    return stem, f"It was added to the {part.kind} as {stem}.{notice}"
