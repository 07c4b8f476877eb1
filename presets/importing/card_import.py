"""Stores cards: as new characters, or for those who bear their names."""

from collections import defaultdict
from dataclasses import replace

from tapster.presets.files import carried_books, keepsakes, recycling
from tapster.presets.files.cards import Card, read_card
from tapster.presets.files.draft import Draft
from tapster.presets.files.identities import new_id
from tapster.presets.files.keepsakes import CARD, PORTRAIT, PRESET, Keepsake, Returning
from tapster.presets.files.lenient import folded
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library
from tapster.presets.files.lorebooks import LoreEntry
from tapster.presets.files.names import file_stem, referenced_stem
from tapster.presets.files.roster import Profile
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.writing import as_json, write_files
from tapster.presets.importing import differences
from tapster.presets.importing.containers import Unpacked
from tapster.presets.importing.outcome import AlreadyStored, Imported, OnClash, counted
from tapster.presets.importing.placing import place
from tapster.presets.settings.forms import Json


def idle_lore(entries: tuple[LoreEntry, ...]) -> list[str]:
    return ["vectorized"] if any(entry.vectorized for entry in entries) else []


def _described(unpacked: Unpacked, kind: str, card: Card) -> Imported:
    lore = f" with {counted(len(card.lore), 'lore entry', 'lore entries')}" if card.lore else ""
    imported = Imported(f"a {kind} card ({unpacked.container}) of {card.name!r}{lore}")
    extensions = folded(folded(unpacked.document.get("data")).get("extensions"))
    has_scripts = bool(extensions.get("regexscripts"))
    imported.no_effect = idle_lore(card.lore) + ["regex scripts"] * has_scripts
    imported.notes += unpacked.notes
    if (world := extensions.get("world")) and not card.lore:
        imported.notes.append(f"It names the lorebook {str(world)[:100]!r}, but does not hold it.")
    return imported


class CardImport:
    """Under the library's lock. New characters are written together, by `finish`.

    So the library is read once, however many cards arrive.
    """

    def __init__(self, library: Library) -> None:
        self._library = library
        self._snapshot: Returning | None = None
        self._bearers = defaultdict[str, list[Profile]](list)
        self._stems: dict[str, Profile] = {}
        self._new_names: set[str] = set()

    def _returning(self) -> Returning:
        """It reads the library, unless that has been done."""
        if self._snapshot is None:
            self._snapshot = Returning(self._library)
            self._stems = {p.stem: p for p in self._snapshot.everyone.values()}
            for profile in self._stems.values():
                self._bearers[profile.name.casefold()].append(profile)
        return self._snapshot

    def finish(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        self._bearers.clear()
        self._new_names.clear()
        if snapshot:
            snapshot.write()

    def take(
        self, unpacked: Unpacked, kind: str, name: str, on_clash: OnClash, file_name: str
    ) -> Imported:
        imported = _described(unpacked, kind, read_card(unpacked.document))
        document, books = carried_books.take_out(unpacked.document)
        unpacked, card = replace(unpacked, document=document), read_card(document)
        stem = file_stem(name or card.name)
        stem += "-character" if stem in (DEFAULT, SIMPLE_PROXY) else ""
        if card.name.casefold() in self._new_names and on_clash != OnClash.KEEP_BOTH:
            self.finish()
        namesakes = self._namesakes(card, stem, is_named=bool(name))
        same = [p for p in namesakes if _has_card(p, card, unpacked, on_clash)]
        waiting = [profile for profile in namesakes if not profile.card_path]
        namesake = min(
            same or waiting or namesakes,
            key=lambda p: (p.stem != file_stem(file_name), p.stem != stem),
            default=None,
        )
        if same and namesake:
            imported.character, done = namesake.id, f"{namesake.name} has this card already"
            imported.notes.insert(0, f"{done}, so nothing was changed.")
        elif on_clash != OnClash.KEEP_BOTH and self._is_broken(stem):
            self._store_for_broken_file(imported, unpacked, stem, on_clash)
        elif namesake and (waiting or on_clash == OnClash.REPLACE):
            self._give(imported, unpacked, namesake, self._store_books(imported, books))
        elif namesake and on_clash == OnClash.REFUSE:
            lost = differences.warning(
                differences.lost_with_card(namesake, card, unpacked.portrait)
            )
            raise AlreadyStored(
                f"There is a {namesake.name} already, with a different card. {lost}"
            )
        else:
            second = " as a second character of that name" if namesake else ""
            imported.notes.insert(0, f"{card.name} was added{second}.")
            self._add(imported, unpacked, card.name, stem, self._store_books(imported, books))
        return imported

    def _namesakes(self, card: Card, stem: str, *, is_named: bool) -> list[Profile]:
        self._returning()
        by_file = self._stems.get(stem)
        if is_named:
            return [by_file] if by_file else []
        bearers = self._bearers[card.name.casefold()]
        return [*bearers, by_file] if by_file and not by_file.file.name else bearers

    def _store_books(self, imported: Imported, books: dict[str, Json]) -> dict[str, str]:
        """Gives their stems here by their own."""
        written, stems = Imported(""), {}
        for own, book in books.items():
            data = as_json(book)
            stems[own], _ = place(self._library, "lorebooks", own, data, OnClash.KEEP_BOTH, written)
            imported.notes.append(f"Its lorebook {stems[own]} is attached.")
        if written.files:
            write_files(self._library.folder, written.files)
        imported.files |= written.files
        return stems

    def _add(
        self, imported: Imported, unpacked: Unpacked, name: str, stem: str, books: dict[str, str]
    ) -> None:
        stem = self._returning().free_stem(stem)
        imported.character, preset = new_id(stem), TomlFile()
        keys = {"name": name, "id": imported.character, "card": stem}
        for key, value in (keys | {"lorebooks": [*books.values()] or None}).items():
            preset.put(key, value)
        # Stored as it came, so that fields we do not know survive.
        files = {PRESET: preset.as_bytes(), CARD: as_json(unpacked.document)}
        files |= {PORTRAIT: unpacked.portrait} if unpacked.portrait else {}
        kept = Keepsake("characters", stem, name, files, imported.character, stem)
        imported.files |= self._returning().add(kept)
        self._new_names.add(name.casefold())

    def _give(
        self, imported: Imported, unpacked: Unpacked, profile: Profile, books: dict[str, str]
    ) -> None:
        self.finish()
        draft, done = (
            Draft(self._library, profile),
            f"It was attached to the preset of {profile.name}.",
        )
        if profile.card_path:
            kept = keepsakes.of_character(self._library, profile)
            imported.undo.append(recycling.keep(self._library, kept, "replaced"))
            done = f"It replaced the card of {profile.name}, whose preset and chats stay."
        if books:
            attached = (books.get(s, s) for s in map(referenced_stem, profile.file.lorebooks))
            draft.preset.put("lorebooks", list(dict.fromkeys([*attached, *books.values()])))
        draft.new_card, draft.portrait = unpacked.document, unpacked.portrait
        imported.files, imported.character = imported.files | draft.save(), draft.id
        imported.notes.insert(0, done)

    def _is_broken(self, stem: str) -> bool:
        """Whether a file of this name cannot be read, and no other character has the card of it."""
        if stem in self._stems or stem not in self._library.characters.paths():
            return False
        path, card = self._library.characters.paths()[stem], self._library.cards.paths().get(stem)
        is_owned = card and any(profile.card_path == card for profile in self._stems.values())
        return bool(self._library.characters.problem(path)) and not is_owned

    def _store_for_broken_file(
        self, imported: Imported, unpacked: Unpacked, stem: str, on_clash: OnClash
    ) -> None:
        library, data = self._library, as_json(unpacked.document)
        place(library, "cards", stem, data, on_clash, imported)
        imported.files |= {f"cards/{stem}.png": unpacked.portrait} if unpacked.portrait else {}
        write_files(library.folder, imported.files)
        imported.notes.append(
            f"The card was stored, but characters/{stem}.toml must be mended first."
        )


def _has_card(profile: Profile, card: Card, unpacked: Unpacked, on_clash: OnClash) -> bool:
    path = profile.card_path
    if not (path and differences.is_same_card(profile.card, card)):
        return False
    # Replace also takes over the fields that have no effect here.
    is_whole = on_clash != OnClash.REPLACE or path.read_bytes() == as_json(unpacked.document)
    return is_whole and differences.has_portrait(profile, unpacked.portrait)
