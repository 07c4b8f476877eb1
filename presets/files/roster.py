"""Who the characters are, and which files are broken."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tapster.presets.files.cards import Card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import FileSet, stem_among
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.names import file_stem, stem_without_marks
from tapster.presets.files.schema import Character

_NO_CARD = Card()


@dataclass(frozen=True)
class Profile:
    # It outlives a rename, and no later character gets it.
    id: str
    stem: str
    file: Character
    card_path: Path | None
    is_shipped: bool
    _cards: FileSet[Card] = field(repr=False, compare=False)

    @cached_property
    def card(self) -> Card:
        """Read only when it is needed, since each request looks through all the characters."""
        with suppress(BadFile):
            return self._cards.read(self.card_path) if self.card_path else _NO_CARD
        return _NO_CARD

    @property
    def name(self) -> str:
        return self.file.name or self.card.name or self.stem.title()

    @property
    def char(self) -> str:
        """The name in messages and prompts."""
        return self.card.nickname or self.name

    @property
    def user(self) -> str:
        return self.file.user

    @property
    def portrait(self) -> Path | None:
        path = self.card_path and self.card_path.with_suffix(".png")
        return path if path and path.is_file() else None


@dataclass(frozen=True)
class Broken:
    kind: str
    stem: str
    path: Path
    reason: str
    # Whether an earlier, good version is still in use.
    is_serving: bool


def new_id(stem: str) -> str:
    # No stem has a full stop, so this is never the id of a file that states none.
    return f"{stem}.{secrets.token_hex(4)}"


def everyone(library: Library) -> dict[str, Profile]:
    """By their ids, in the order of their names."""
    paths, cards = library.characters.paths(), library.cards.paths()
    files = {stem: file for stem, file in library.selectable_characters().items() if stem in paths}
    found: dict[str, Profile] = {}
    # A file that was copied by hand repeats an id, which stays with the file it was made for.
    for stem in sorted(files, key=lambda stem: files[stem].id.partition(".")[0] not in (stem, "")):
        file = files[stem]
        card_path = cards.get(stem_among(cards, file.card) or "") if file.card else None
        claims = (file.id or stem_without_marks(paths[stem].stem), stem, f"{stem}.file")
        identity = next(claim for claim in claims if claim not in found)
        is_shipped = paths[stem].is_relative_to(SHIPPED)
        found[identity] = Profile(identity, stem, file, card_path, is_shipped, library.cards)
    return dict(sorted(found.items(), key=lambda item: item[1].name.casefold()))


def find(library: Library, identity: str) -> Profile | None:
    return everyone(library).get(identity)


def require(library: Library, identity: str) -> Profile:
    if profile := find(library, identity):
        return profile
    raise ValueError("the character has been deleted, or its file is broken")


def called(profiles: list[Profile], name: str) -> Profile | None:
    """The character who bears this name now."""
    wanted, stem = name.strip().casefold(), file_stem(name)
    bearers = [p for p in profiles if p.name.casefold() == wanted]
    bearers = bearers or [p for p in profiles if p.stem == stem and not p.file.name]
    return min(bearers, key=lambda profile: profile.stem != stem, default=None)


def named(library: Library, name: str) -> Profile | None:
    """By any name that it has or had, its file's too."""
    profiles, stem = list(everyone(library).values()), file_stem(name)
    by_stem = {profile.stem: profile for profile in profiles}
    earlier = {
        file_stem(former): profile
        for profile in profiles
        for former in (*profile.file.former_names, profile.id)
    }
    return (
        by_stem.get(name.strip().casefold())
        or called(profiles, name)
        or by_stem.get(stem)
        or earlier.get(stem)
        or next((profile for profile in profiles if file_stem(profile.char) == stem), None)
    )


def broken_files(library: Library) -> list[Broken]:
    found = []
    for kind, file_set in library.file_sets.items():
        for stem, path in sorted(file_set.paths().items()):
            reason, is_serving = file_set.problem(path), False
            if kind == "characters":
                reason = reason or library.unmet_need(stem)
            if reason:
                with suppress(BadFile):
                    library.preset([stem]) if kind == "characters" else file_set.read(path)
                    is_serving = True
                found.append(Broken(kind, stem, path, reason, is_serving))
    return found
