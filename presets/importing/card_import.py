"""Stores a card: as a new character, or for the one who bears its name."""

from pathlib import Path

from tapster.presets.files import roster
from tapster.presets.files.cards import read_card
from tapster.presets.files.draft import Draft
from tapster.presets.files.lenient import folded
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library
from tapster.presets.files.lorebooks import LoreEntry
from tapster.presets.files.names import file_stem
from tapster.presets.files.roster import Profile
from tapster.presets.files.writing import as_json, write_files
from tapster.presets.importing.containers import Unpacked, is_same_picture
from tapster.presets.importing.outcome import AlreadyStored, Imported, OnClash


def idle_lore(entries: tuple[LoreEntry, ...]) -> list[str]:
    return ["vectorized"] if any(entry.vectorized for entry in entries) else []


def import_card(
    unpacked: Unpacked, kind: str, library: Library, name: str, on_clash: OnClash
) -> Imported:
    card = read_card(unpacked.document)
    lore = f" with {len(card.lore)} lore entries" if card.lore else ""
    imported = Imported(f"a {kind} card ({unpacked.container}) of {card.name!r}{lore}")
    extensions = folded(folded(unpacked.document.get("data")).get("extensions"))
    imported.no_effect = idle_lore(card.lore) + ["regex scripts"] * bool(
        extensions.get("regexscripts")
    )
    if (world := extensions.get("world")) and not card.lore:
        imported.notes.append(f"It names the lorebook {str(world)[:100]!r}, but does not hold it.")

    stem = file_stem(name or card.name)
    stem += "-character" if stem in (DEFAULT, SIMPLE_PROXY) else ""
    profiles = list(roster.everyone(library).values())
    namesakes = [p for p in profiles if (p.stem == stem if name else _bears(p, card.name))]
    same = [p for p in namesakes if _is_stored(p.card_path, unpacked)]
    namesake = min(same or namesakes, key=lambda profile: profile.stem != stem, default=None)
    if same and namesake:
        imported.character = namesake.id
        imported.notes.insert(0, f"{namesake.name} has this card already, so nothing was changed.")
    elif on_clash != OnClash.KEEP_BOTH and _is_broken(library, stem, profiles):
        _store_for_broken_file(imported, unpacked, library, stem, on_clash)
    else:
        draft, done = _draft_for(namesake, library, card.name, stem, on_clash)
        # Stored as it came, so that fields we do not know survive.
        draft.new_card, draft.portrait = unpacked.document, unpacked.portrait
        imported.files, imported.character = draft.save(), draft.id
        imported.notes.insert(0, done)
    return imported


def _bears(profile: Profile, name: str) -> bool:
    is_unnamed = not profile.file.name and profile.stem == file_stem(name)
    return is_unnamed or profile.name.casefold() == name.casefold()


def _is_stored(path: Path | None, unpacked: Unpacked) -> bool:
    if path is None or not path.exists() or path.read_bytes() != as_json(unpacked.document):
        return False
    portrait = path.with_suffix(".png")
    return not unpacked.portrait or (
        portrait.exists() and is_same_picture(portrait.read_bytes(), unpacked.portrait)
    )


def _draft_for(
    namesake: Profile | None, library: Library, name: str, stem: str, on_clash: OnClash
) -> tuple[Draft, str]:
    if namesake and not namesake.card_path:
        return Draft(library, namesake), f"It was attached to the preset of {namesake.name}."
    if namesake and on_clash == OnClash.REPLACE:
        done = f"It replaced the card of {namesake.name}, whose preset and chats stay."
        return Draft(library, namesake), done
    if namesake and on_clash == OnClash.REFUSE:
        raise AlreadyStored(f"There is a {namesake.name} already, with a different card.")
    draft = Draft(library)
    draft.begin(name, stem)
    return draft, f"{name} was added{' as a second character of that name' if namesake else ''}."


def _is_broken(library: Library, stem: str, profiles: list[Profile]) -> bool:
    """Whether a file of this name cannot be read, and no other character has the card of it."""
    card = library.cards.paths().get(stem)
    is_known = any(p.stem == stem or (card and p.card_path == card) for p in profiles)
    return stem in library.characters.paths() and not is_known


def _store_for_broken_file(
    imported: Imported, unpacked: Unpacked, library: Library, stem: str, on_clash: OnClash
) -> None:
    stored = library.cards.paths().get(stem)
    if stored and on_clash == OnClash.REFUSE and not _is_stored(stored, unpacked):
        raise AlreadyStored(f"A different card is stored as {stem} already.")
    imported.files = {f"cards/{stem}.json": as_json(unpacked.document)}
    imported.files |= {f"cards/{stem}.png": unpacked.portrait} if unpacked.portrait else {}
    write_files(library.folder, imported.files)
    imported.notes.append(f"The card was stored, but characters/{stem}.toml must be mended first.")
