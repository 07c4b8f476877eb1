"""A character's files, opened to be changed. Comments and unknown fields stay as they are."""

import json

from tapster.presets.files import roster
from tapster.presets.files.cards import new_card, read_card, set_field
from tapster.presets.files.file_set import DELETED
from tapster.presets.files.identities import new_id
from tapster.presets.files.library import DEFAULT, SHIPPED, SIMPLE_PROXY, Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.roster import Profile
from tapster.presets.files.schema import Character
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.writing import as_json, free_stem, write_files
from tapster.presets.settings.forms import Json

_LONGEST_NAME = 200


class Draft:
    """Use it inside `changing`. With no profile, the character is new."""

    def __init__(self, library: Library, profile: Profile | None = None) -> None:
        self._library, self._profile = library, profile
        self._path = library.characters.paths()[profile.stem] if profile else None
        if self._path and (problem := library.characters.problem(self._path)):
            raise ValueError(f"{self._path} has a mistake that must be mended first: {problem}")
        self.preset = TomlFile(self._path or b"")
        self.stem, self.id = (profile.stem, profile.id) if profile else ("", "")
        self._name = profile.name if profile else ""
        self._card_path = profile.card_path if profile else None
        # These two are None for as long as they are not to be written.
        self.new_card: Json | None = None
        self.portrait: bytes | None = None

    @property
    def card(self) -> Json:
        """Asking for it marks it as changed, and gives a character with no card an empty one."""
        if self.new_card is None:
            path = self._card_path
            self.new_card = json.loads(path.read_bytes()) if path else new_card(self._name)
        return self.new_card

    def begin(self, name: str, file_name: str = "") -> None:
        """Makes it a character of its own, whatever it was opened from."""
        if self._profile and self._card_path:
            self.new_card, portrait = self.card, self._profile.portrait
            self.portrait = portrait.read_bytes() if portrait else None
        self._profile = self._path = self._card_path = None
        self._name, self.stem = name, self._free_stem(file_name or name)
        self.id = new_id(self.stem)
        for key, value in {"name": name, "id": self.id, "former_names": None}.items():
            self.preset.put(key, value)

    def rename(self, name: str) -> None:
        assert self._profile
        self._name = name
        self.preset.put("name", name)
        if self._card_path:
            set_field(self.card, "name", name)
        if (stem := self._free_stem(name)) != self.stem:
            former = dict.fromkeys((*self._profile.file.former_names, self.stem))
            self.preset.put("id", self.id)
            self.preset.put("former_names", [old for old in former if old != stem])
            self.stem = stem

    def require_free(self, name: str) -> None:
        if not name or len(name) > _LONGEST_NAME or "\n" in name:
            raise ValueError(f"it needs a name, on one line of up to {_LONGEST_NAME} characters")
        others = [p for p in roster.everyone(self._library).values() if p.id != self.id]
        is_borne = any(other.name.casefold() == name.casefold() for other in others)
        if is_borne or file_stem(name) in (DEFAULT, SIMPLE_PROXY):
            raise ValueError(f"the name {name!r} is taken. Choose another, or edit that character")

    def _free_stem(self, name: str) -> str:
        taken = {DEFAULT, SIMPLE_PROXY, *self._library.characters.paths()}
        return free_stem(name, taken - {self._profile.stem if self._profile else ""})

    def save(self) -> dict[str, bytes]:
        """Returns what it wrote, by the places in the data folder."""
        files = self._card_files() if self.new_card or self.portrait else {}
        Character.model_validate(self.preset.table.unwrap())
        files[f"characters/{self.stem}.toml"] = self.preset.as_bytes()
        write_files(self._library.folder, files)
        if not self._profile or self._profile.stem != self.stem:
            self._library.identities.assign({self.stem: (self.id, self.id)})
        if self._profile and self._profile.stem != self.stem:
            remove_preset(self._library, self._profile.stem)
        return files

    def _card_files(self) -> dict[str, bytes]:
        read_card(self.card)
        path, profile, portrait = self._card_path, self._profile, self.portrait
        if path and profile and not is_card_shared(self._library, profile):
            stem = file_stem(path.stem)
        else:
            # Whoever shares the card must not change with it, so this character gets a copy.
            stem = free_stem(self.stem, card_stems(self._library))
            self.preset.put("card", stem)
            if profile and profile.portrait:
                portrait = portrait or profile.portrait.read_bytes()
        picture = {f"cards/{stem}.png": portrait} if portrait else {}
        return {f"cards/{stem}.json": as_json(self.card)} | picture


def card_stems(library: Library) -> set[str]:
    """A portrait that was left behind takes its name too, or a new card would wear it."""
    portraits = (library.folder / "cards").glob("*.png")
    return {*library.cards.paths(), *(file_stem(path.stem) for path in portraits)}


def is_card_shared(library: Library, profile: Profile) -> bool:
    others = (other for other in roster.everyone(library).values() if other.stem != profile.stem)
    return any(other.card_path == profile.card_path for other in others)


def remove_preset(library: Library, stem: str) -> None:
    if (SHIPPED / f"characters/{stem}.toml").exists():
        path = library.characters.paths()[stem]
        write_files(library.folder, {f"characters/{stem}{DELETED}": b""})
        if not path.is_relative_to(SHIPPED):
            path.unlink()
    else:
        library.characters.paths()[stem].unlink()
    library.forget(stem)
