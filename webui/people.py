"""The characters and the user, as the page shows them."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tapster.presets.building.macros import expand
from tapster.presets.files.cards import Card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.library import Library
from tapster.presets.files.schema import Character
from tapster.proxy.http.errors import HttpError


@dataclass(frozen=True)
class Person:
    stem: str
    name: str
    card: Card
    portrait: Path | None = None
    # The user's name, where the character's file fixes it.
    user: str = ""

    def names(self, settings: dict[str, str]) -> dict[str, str]:
        return {
            "char": self.card.nickname or self.name,
            "user": self.user or settings.get("user") or "User",
        }

    @cached_property
    def portrait_version(self) -> int:
        return self.portrait.stat().st_mtime_ns if self.portrait else 0

    @property
    def blurb(self) -> str:
        text = self.card.personality or self.card.scenario or self.card.description
        return expand(text[:400], {"char": self.name, "user": "you"})


def _person(library: Library, stem: str, character: Character, cards: dict[str, Path]) -> Person:
    path, card = cards.get(character.card_stem), Card()
    with suppress(BadFile):
        card = library.cards.read(path) if path else card
    portrait = path.with_suffix(".png") if path and path.with_suffix(".png").is_file() else None
    return Person(stem, character.name or card.name or stem.title(), card, portrait, character.user)


def everyone(library: Library) -> dict[str, Person]:
    cards = library.cards.paths()
    people = (
        _person(library, stem, character, cards)
        for stem, character in library.selectable_characters().items()
    )
    return {person.stem: person for person in sorted(people, key=lambda p: p.name.casefold())}


def person(library: Library, stem: str) -> Person:
    if path := library.characters.paths().get(stem):
        return _person(library, stem, library.characters.read(path), library.cards.paths())
    raise HttpError(404, "There is no such character.")


def person_or_stand_in(library: Library, stem: str) -> Person:
    """A chat can still be read and exported when its character's file is gone or broken."""
    with suppress(HttpError, BadFile):
        return person(library, stem)
    return Person(stem, stem.title(), Card())
