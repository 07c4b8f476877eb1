"""Finds the name under which a lorebook, a sampler preset or a format is stored."""

import json
from contextlib import suppress
from itertools import count

from tapster.presets.files import keepsakes, recycling
from tapster.presets.files.carried_books import entries_of
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.names import file_stem
from tapster.presets.importing.outcome import AlreadyStored, Imported, OnClash


def _is_same(kind: str, stored: bytes, data: bytes) -> bool:
    if kind == "lorebooks" and stored != data:
        with suppress(ValueError):
            one, other = (entries_of(json.loads(raw)) for raw in (stored, data))
            return [vars(e) | {"uid": ""} for e in one] == [vars(e) | {"uid": ""} for e in other]
    return stored == data


def clashes(library: Library, kind: str, stem: str, data: bytes) -> bool:
    stored = library.file_sets[kind].paths().get(stem)
    is_users = stored and not stored.is_relative_to(SHIPPED)
    return bool(stored and is_users and not _is_same(kind, stored.read_bytes(), data))


def place(
    library: Library, kind: str, stem: str, data: bytes, on_clash: OnClash, imported: Imported
) -> tuple[str, str]:
    """Adds it to the files to write. Gives its stem, and a sentence that says what that does."""
    paths = library.file_sets[kind].paths()
    if clashes(library, kind, stem, data):
        if on_clash == OnClash.REFUSE:
            raise AlreadyStored(
                f"A different {stem} is among the {kind} already. Replace would lose its "
                "contents, for every character that uses it. That can be undone."
            )
        if on_clash == OnClash.REPLACE:
            kept = keepsakes.of_file(library, kind, stem)
            imported.undo.append(recycling.keep(library, kept, "replaced"))
            imported.files[keepsakes.place_of(kind, stem)] = data
            return stem, f"It replaced {stem}, for every character that uses that."
        others = (file_stem(f"{stem} {number}") for number in count(2))
        stem = next(other for other in others if not clashes(library, kind, other, data))
    if stem in paths and _is_same(kind, paths[stem].read_bytes(), data):
        return stem, f"It was stored as {stem} already."
    imported.files[keepsakes.place_of(kind, stem)] = data
    return stem, f"It was added to the {kind} as {stem}."
