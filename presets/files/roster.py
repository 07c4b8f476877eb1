"""Who the characters are, and which files are broken."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tapster.presets.files import migration
from tapster.presets.files.cards import Card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import FileSet, stem_among
from tapster.presets.files.library import DEFAULT, SHIPPED, SIMPLE_PROXY, Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Character

Derived = TypeVar("Derived")

_NO_CARD = Card()
_PATIENCE_SECONDS = 1
_NOBODY = (DEFAULT, SIMPLE_PROXY)


@dataclass(frozen=True)
class Profile:
    # It outlives a rename, and no later character gets it.
    id: str
    stem: str
    file: Character
    card_path: Path | None
    is_shipped: bool
    card: Card = field(repr=False, compare=False)

    @cached_property
    def name(self) -> str:
        return self.file.name or self.card.name or self.stem.title()

    @cached_property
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


def _derived(
    library: Library, make: Callable[[Library], Derived], sets: Sequence[FileSet[Any]]
) -> Derived:
    """It is made again only once one of these files has changed."""

    def versions() -> tuple[int, ...]:
        return tuple(file_set.version for file_set in sets)

    earlier = library.derived.get(make.__name__)
    is_stale = not earlier or earlier[0] != versions()
    # A long import holds the lock, and requests go on with the library as it was.
    if is_stale and library.lock.acquire(timeout=_PATIENCE_SECONDS if earlier else -1):
        try:
            for file_set in sets:
                file_set.sweep(is_whole=True)
            library.derived[make.__name__] = versions(), make(library)
        finally:
            library.lock.release()
    made: Derived = library.derived[make.__name__][1]
    return made


def everyone(library: Library, *, looks_closely: bool = False) -> Mapping[str, Profile]:
    """By their ids, in the order of their names. Looking closely takes longer the more they are."""
    sets = (library.characters, library.cards)
    for file_set in sets:
        file_set.sweep(is_whole=looks_closely)
    return _derived(library, _profiles, sets)


def _profiles(library: Library) -> dict[str, Profile]:
    first_ids: dict[str, str] = {}
    if not library.identities.are_recorded:
        first_ids = migration.earlier_ids(library)
        migration.mend_references(library)
    files, paths, cards = library.selectable_characters(), library.characters.paths(), library.cards
    # A file that is broken today must have its id once it has been mended.
    stated = {stem: files[stem].id if stem in files else "" for stem in first_ids or files}
    ids = library.identities.of({s: id for s, id in stated.items() if s not in _NOBODY}, first_ids)
    card_paths, shipped, found = cards.paths(), str(SHIPPED), []
    for stem in files.keys() & ids.keys() & paths.keys():
        card = files[stem].card and stem_among(card_paths, files[stem].card)
        path, read = (card_paths[card], cards.as_swept(card)) if card else (None, None)
        is_shipped = str(paths[stem]).startswith(shipped)
        found.append(Profile(ids[stem], stem, files[stem], path, is_shipped, read or _NO_CARD))
    return {p.id: p for p in sorted(found, key=lambda p: (p.name.casefold(), p.stem))}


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
    bearers = bearers or [p for p in profiles if p.char.casefold() == wanted]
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
    for file_set in (sets := list(library.file_sets.values())):
        file_set.sweep(is_whole=True)
    return _derived(library, _broken_files, sets)


def _broken_files(library: Library) -> list[Broken]:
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
