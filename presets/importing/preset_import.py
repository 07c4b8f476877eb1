"""Stores a character's preset: for the character that it came from, or as a new one."""

import tomllib

from tapster.presets.files import keepsakes, recycling, roster
from tapster.presets.files.draft import Draft
from tapster.presets.files.identities import new_id
from tapster.presets.files.keepsakes import PRESET, Keepsake, Returning
from tapster.presets.files.library import Library
from tapster.presets.files.names import file_stem, referenced_stem
from tapster.presets.files.roster import Profile
from tapster.presets.files.schema import Character
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.importing import differences
from tapster.presets.importing.outcome import AlreadyStored, Companions, Imported, OnClash

_KINDS = {"lorebooks": "lorebooks", "sampler": "samplers", "format": "formats"}
_APART = dict.fromkeys(("id", "name", "former_names", "card"))


def read_preset(raw: bytes) -> Character:
    return Character.model_validate(tomllib.loads(raw.decode("utf-8-sig")))


def with_companions(raw: bytes, companions: Companions) -> bytes:
    """It names its files as they were stored here."""
    file, preset = read_preset(raw), None
    for key, kind in _KINDS.items():
        given = getattr(file, key)
        stems = [referenced_stem(n) for n in ([given] if isinstance(given, str) else given) if n]
        if (stored := [companions.stem(kind, stem) for stem in stems]) != stems:
            preset = preset or TomlFile(raw)
            preset.put(key, stored[0] if isinstance(given, str) else stored)
    return preset.as_bytes() if preset else raw


def is_same_preset(one: Character, other: Character) -> bool:
    return dict(one) | _APART == dict(other) | _APART


def import_preset(
    raw: bytes, file_name: str, library: Library, on_clash: OnClash, companions: Companions
) -> Imported:
    raw = with_companions(raw, companions)
    file, returning = read_preset(raw), Returning(library)
    name = file.name or file_name
    imported = Imported(f"the preset of {name!r}")
    # One that has just arrived under the same name is a namesake.
    others = [p for p in returning.everyone.values() if p.id not in companions.characters.values()]
    owner = returning.everyone.get(file.id) or roster.called(others, name)
    lost = differences.lost_with_preset(owner, file) if owner else []
    if owner and is_same_preset(owner.file, file):
        imported.character, done = owner.id, f"{owner.name} has it already, so nothing was changed."
    elif owner and lost and on_clash == OnClash.REFUSE:
        warning = differences.warning(lost)
        raise AlreadyStored(f"{owner.name} has a different preset already. {warning}")
    elif owner and not (lost and on_clash == OnClash.KEEP_BOTH):
        _give(imported, TomlFile(raw), library, owner)
        done = f"It is now the preset of {owner.name}, whose card and chats stay."
    else:
        _add(imported, TomlFile(raw), returning, file_stem(file_name), owner, file.id)
        done = f"{name} was added{'' if owner else ', and has no card yet'}."
    companions.characters[file.id or imported.character] = imported.character
    imported.notes.append(done)
    if (profile := roster.find(library, imported.character)) and (
        need := library.unmet_need(profile.stem)
    ):
        imported.notes.append(f"It cannot be used until this is imported too: {need}")
    return imported


def _give(imported: Imported, preset: TomlFile, library: Library, owner: Profile) -> None:
    draft = Draft(library, owner)
    kept = keepsakes.of_character(library, owner)
    imported.undo.append(recycling.keep(library, kept, "replaced"))
    for key in _APART:
        preset.put(key, draft.preset.table.get(draft.preset.spelling(key)))
    draft.preset = preset
    imported.files, imported.character = draft.save(), owner.id


def _add(
    imported: Imported,
    preset: TomlFile,
    returning: Returning,
    stem: str,
    original: Profile | None,
    own_id: str,
) -> None:
    imported.character = own_id if own_id and own_id not in returning.everyone else new_id(stem)
    preset.put("id", imported.character)
    # A card that bears the file's name here may be anybody's.
    preset.put("card", (original.file.card or None) if original else None)
    files = {PRESET: preset.as_bytes()}
    imported.files = returning.add(Keepsake("characters", stem, stem, files, imported.character))
    returning.write()
