"""A character's or a file's stored bytes, taken so that they can be put back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

from tapster.presets.files import roster
from tapster.presets.files.draft import card_stems, is_card_shared
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.roster import Profile
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.writing import free_stem, write_files

PRESET, CARD, PORTRAIT, FILE = "preset.toml", "card.json", "portrait.png", "file"
_MOST_HELD_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Keepsake:
    # "characters", or the folder of another kind of file.
    kind: str
    stem: str
    name: str
    files: Mapping[str, bytes] = field(repr=False)
    # These two are a character's. With no id, it is a single file.
    id: str = ""
    card_stem: str = ""
    # The ids of the characters and of the chats that used a file.
    users: tuple[str, ...] = ()
    chats: tuple[str, ...] = ()


def of_character(library: Library, profile: Profile) -> Keepsake:
    paths = {
        PRESET: library.characters.paths()[profile.stem],
        CARD: profile.card_path,
        PORTRAIT: profile.portrait,
    }
    files = {name: path.read_bytes() for name, path in paths.items() if path}
    card_stem = file_stem(profile.card_path.stem) if profile.card_path else ""
    return Keepsake("characters", profile.stem, profile.name, files, profile.id, card_stem)


def of_file(library: Library, kind: str, stem: str) -> Keepsake:
    path = library.file_sets[kind].paths()[stem]
    files = {FILE: path.read_bytes()}
    if kind == "cards" and (portrait := path.with_suffix(".png")).is_file():
        files[PORTRAIT] = portrait.read_bytes()
    return Keepsake(kind, stem, stem, files)


def place_of(kind: str, stem: str) -> str:
    return f"{kind}/{stem}.{'json' if kind in ('lorebooks', 'cards') else 'toml'}"


class Returning:
    """Puts characters back under their ids. Another who has taken the name keeps the files."""

    def __init__(self, library: Library) -> None:
        self._library, self.everyone = library, roster.everyone(library, looks_closely=True)
        self._stems = {DEFAULT, SIMPLE_PROXY, *library.characters.paths()}
        self._cards, self._ids = card_stems(library), dict[str, tuple[str, str]]()
        self._files: dict[str, bytes] = {}

    def add(self, kept: Keepsake) -> dict[str, bytes]:
        """Gives what is to be written for it, by the places in the data folder."""
        if sum(map(len, self._files.values())) > _MOST_HELD_BYTES:
            self.write()
        before = len(self._files)
        present, preset = self.everyone.get(kept.id), TomlFile(kept.files[PRESET])
        stem = present.stem if present else free_stem(kept.stem, self._stems)
        data = kept.files[PRESET]
        if CARD in kept.files:
            card = self._card_stem(kept, present)
            if card != kept.card_stem:
                preset.put("card", card)
                data = preset.as_bytes()
            self._files[f"cards/{card}.json"] = kept.files[CARD]
            if PORTRAIT in kept.files:
                self._files[f"cards/{card}.png"] = kept.files[PORTRAIT]
            else:
                (self._library.folder / f"cards/{card}.png").unlink(missing_ok=True)
            self._cards.add(card)
        self._files[f"characters/{stem}.toml"] = data
        self._stems.add(stem)
        self._ids[stem] = str(preset.table.get(preset.spelling("id"), "")).strip(), kept.id
        return dict(islice(self._files.items(), before, None))

    def _card_stem(self, kept: Keepsake, present: Profile | None) -> str:
        if present and present.card_path and not is_card_shared(self._library, present):
            return file_stem(present.card_path.stem)
        stored = self._library.cards.paths().get(kept.card_stem)
        data = self._files.get(f"cards/{kept.card_stem}.json") or (stored and stored.read_bytes())
        portrait = self._files.get(f"cards/{kept.card_stem}.png")
        if stored and (path := stored.with_suffix(".png")).is_file():
            portrait = path.read_bytes()
        is_same = (data, portrait) == (kept.files[CARD], kept.files.get(PORTRAIT))
        return kept.card_stem if is_same else free_stem(kept.card_stem, self._cards)

    def free_stem(self, name: str) -> str:
        return free_stem(name, self._stems)

    def write(self) -> None:
        if self._files:
            self._library.folder.mkdir(parents=True, exist_ok=True)
            self._library.identities.assign(self._ids)
            write_files(self._library.folder, self._files)
        self._files, self._ids = {}, {}
