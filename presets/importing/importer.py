"""Tells what a file is, and has it stored."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Self

from tapster.native.errors import RequestError
from tapster.presets.files.cards import card_kind
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import explain
from tapster.presets.files.lenient import folded
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.writing import write_files
from tapster.presets.importing import unread
from tapster.presets.importing.card_import import CardImport
from tapster.presets.importing.containers import MOST_FILE_BYTES, unpack
from tapster.presets.importing.outcome import (
    AlreadyStored,
    Companions,
    Imported,
    IsAChat,
    IsPersonas,
    OnClash,
)
from tapster.presets.importing.parts import Part, is_character_preset, own_part, parts_of
from tapster.presets.importing.placing import place
from tapster.presets.importing.preset_import import import_preset
from tapster.presets.settings.forms import Json

_UNKNOWN = "it is no card, lorebook, chat, sampler preset or template"


class Importer:
    """For files that arrive together. Cards are sure to be stored only after `finish`."""

    def __init__(self, library: Library, on_clash: OnClash) -> None:
        self.library, self.on_clash, self.companions = library, on_clash, Companions()
        self._cards = CardImport(library)
        self.finish = self._cards.finish

    def __enter__(self) -> Self:
        self.library.lock.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.finish()
        except OSError as error:
            raise RequestError(f"The cards were not stored: {error}.") from error
        finally:
            self.library.lock.release()

    def take(
        self,
        file: BinaryIO,
        path: Path,
        name: str = "",
        complete: Callable[[Json], Json] = lambda card: card,
    ) -> Imported:
        """`path` only names the file. Raises `AlreadyStored`, `IsAChat` or another `BadFile`."""
        try:
            return self._take(_read(file, path), path, name, complete)
        except (AlreadyStored, IsAChat, IsPersonas):
            raise
        except (OSError, ValueError, RecursionError, RequestError) as error:
            raise BadFile(path, explain(error)) from error

    def _take(
        self, raw: bytes, path: Path, name: str, complete: Callable[[Json], Json]
    ) -> Imported:
        if path.suffix.lower() == ".toml":
            if not is_character_preset(raw):
                return self._store([own_part(raw, path.stem)], name)
            self.finish()
            return import_preset(
                raw, name or path.stem, self.library, self.on_clash, self.companions
            )
        unpacked = unpack(raw)
        if isinstance(unpacked.document.get("personas"), dict):
            raise IsPersonas(path, "it holds personas")
        if parts := parts_of(unpacked.document, name, path.stem):
            return self._store(parts, name)
        if not (kind := card_kind(unpacked.document)):
            raise ValueError(_UNKNOWN)
        unpacked = replace(unpacked, document=complete(unpacked.document))
        imported = self._cards.take(unpacked, kind, name, self.on_clash, path.stem)
        self.companions.characters[path.name] = imported.character
        return imported

    def _store(self, parts: list[Part], name: str) -> Imported:
        imported = Imported(" and ".join(part.what for part in parts))
        for part in parts:
            # --name is the very name to store one file under.
            stem, notice = file_stem(name) if name and len(parts) == 1 else part.stem, ""
            if any((SHIPPED / part.kind).glob(f"{stem}.*")):
                if name:
                    notice = " It takes the place of Tapster's own, for all who use that."
                else:
                    stem, notice = f"{stem}-imported", f" Tapster's own {stem} stays as it is."
            stem, note = place(self.library, part.kind, stem, part.data, self.on_clash, imported)
            self.companions.stems[part.kind, part.stem] = stem
            imported.notes.append(note + notice)
            imported.no_effect += part.no_effect
        write_files(self.library.folder, imported.files)
        return imported


def _read(file: BinaryIO, path: Path) -> bytes:
    if reason := unread.by_suffix(path.suffix):
        raise ValueError(reason)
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
