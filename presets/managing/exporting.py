"""Writes characters and lorebooks in the forms that SillyTavern reads."""

import io
import json
import zipfile
from dataclasses import dataclass

from tapster.presets.files import carried_books, roster
from tapster.presets.files.cards import as_current_card, new_card, set_field
from tapster.presets.files.file_set import stem_among
from tapster.presets.files.library import Library
from tapster.presets.files.lorebooks import entry_list
from tapster.presets.files.names import file_stem
from tapster.presets.files.roster import Profile
from tapster.presets.files.schema import nearest
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.writing import as_json, changing
from tapster.presets.managing import packing
from tapster.presets.managing.stored import path_of
from tapster.presets.settings.forms import Json

MEDIA_TYPES = {
    "json": "application/json",
    "png": "image/png",
    "charx": "application/zip",
    "toml": "application/toml",
    "zip": "application/zip",
}
_IN_A_CARD = {"id", "former_names", "name", "card", "lorebooks"}


@dataclass(frozen=True)
class Export:
    file_name: str
    data: bytes
    media_type: str
    notes: tuple[str, ...] = ()


def export_notes(library: Library, identity: str) -> tuple[str, ...]:
    """What a card of this character holds beyond its own, and what it leaves out."""
    with changing(library, "The character cannot be exported"):
        return _notes(roster.require(library, identity))


def _notes(profile: Profile) -> tuple[str, ...]:
    notes, file = [], profile.file
    if file.lorebooks:
        notes.append(f"The card's own book takes in the lorebooks {', '.join(file.lorebooks)}.")
    if left := sorted(file.model_fields_set - _IN_A_CARD):
        notes.append(
            f"A card has no place for the preset ({', '.join(left)}). The zip has everything."
        )
    return tuple(notes)


def export_character(library: Library, identity: str, form: str) -> Export:
    """`form` is a key of `MEDIA_TYPES`, where "toml" gives the preset and "zip" everything."""
    with changing(library, "The character was not exported"):
        profile = roster.require(library, identity)
        if form not in MEDIA_TYPES:
            raise ValueError(f"the forms are {', '.join(MEDIA_TYPES)}")
        name = f"{profile.stem}.{form}"
        if form == "toml":
            preset = TomlFile(library.characters.paths()[profile.stem])
            preset.put("name", profile.name)
            preset.put("id", profile.id)
            return Export(name, preset.as_bytes(), MEDIA_TYPES[form])
        if form == "zip":
            with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                packing.pack(archive, library, [profile.id])
            return Export(name, file.getvalue(), MEDIA_TYPES[form])
        portrait = profile.portrait.read_bytes() if profile.portrait else None
        data = _packed(_card_of(library, profile), portrait, form)
        return Export(name, data, MEDIA_TYPES[form], _notes(profile))


def export_named(library: Library, name: str, form: str) -> Export:
    """The character of this name, or else the card or the lorebook."""
    if profile := roster.named(library, name):
        return export_character(library, profile.id, form)
    with changing(library, "It was not exported"):
        cards, books = library.cards.paths(), library.lorebooks.paths()
        if (stem := stem_among(cards, name)) and form not in ("toml", "zip"):
            picture = cards[stem].with_suffix(".png")
            document = as_current_card(json.loads(cards[stem].read_bytes()))
            data = _packed(document, picture.read_bytes() if picture.exists() else None, form)
            return Export(f"{stem}.{form}", data, MEDIA_TYPES[form])
        if (stem := stem_among(books, name)) and form == "json":
            return export_file(library, "lorebooks", stem)
        known = [*library.selectable_characters(), *cards, *books]
        raise ValueError(f"there is no {name!r} to write as {form}.{nearest(name, known)}")


def _packed(document: Json, portrait: bytes | None, form: str) -> bytes:
    if form == "json":
        return as_json(document)
    # Imported here, to keep Pillow out of the server's memory.
    from tapster.presets.importing.containers import charx_card, png_card

    return (png_card if form == "png" else charx_card)(document, portrait)


def _card_of(library: Library, profile: Profile) -> Json:
    path = profile.card_path
    document = as_current_card(json.loads(path.read_bytes())) if path else new_card(profile.name)
    if profile.name != profile.card.name:
        set_field(document, "name", profile.name)
    if profile.file.lorebooks:
        stems = library.lorebooks.paths()
        paths = dict.fromkeys(
            path_of(library, "lorebooks", stem_among(stems, name) or name)
            for name in profile.file.lorebooks
        )
        books = {file_stem(path.stem): json.loads(path.read_bytes()) for path in paths}
        carried_books.put_in(document, books)
    return document


def export_file(library: Library, kind: str, stem: str) -> Export:
    with changing(library, "It was not exported"):
        data = path_of(library, kind, stem).read_bytes()
        if kind != "lorebooks":
            notes = ("Only Tapster reads this file.",)
            return Export(f"{stem}.toml", data, MEDIA_TYPES["toml"], notes)
        book = json.loads(data)
        if not isinstance(entry_list(book), dict):
            data = as_json(carried_books.as_world_info(carried_books.entries_of(book)))
        return Export(f"{stem}.json", data, MEDIA_TYPES["json"])
