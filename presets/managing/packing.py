"""Chooses the files that go into a zip: some characters with all that they use, or everything."""

import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain

from tapster.presets.files import bundle, keepsakes, roster
from tapster.presets.files.keepsakes import Keepsake
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.names import referenced_stem
from tapster.presets.files.roster import Profile


def _own(library: Library, files: Iterable[tuple[str, str]]) -> Iterator[Keepsake]:
    for kind, stem in dict.fromkeys(files):
        path = library.file_sets[kind].paths().get(stem)
        if path and not path.is_relative_to(SHIPPED):
            yield keepsakes.of_file(library, kind, stem)


def _used_by(profile: Profile) -> Iterator[tuple[str, str]]:
    file = profile.file
    names = {"lorebooks": file.lorebooks, "samplers": (file.sampler,), "formats": file.format}
    return ((kind, referenced_stem(name)) for kind in names for name in names[kind] if name)


def pack(
    archive: zipfile.ZipFile,
    library: Library,
    characters: Iterable[str],
    more_files: Iterable[tuple[str, str]] = (),
) -> None:
    with library.lock:
        profiles = [roster.require(library, identity) for identity in characters]
        files = _own(library, chain(more_files, *map(_used_by, profiles)))
        people = (keepsakes.of_character(library, profile) for profile in profiles)
        bundle.write(archive, chain(files, people), [])


def pack_everything(archive: zipfile.ZipFile, library: Library) -> None:
    with library.lock:
        everyone = roster.everyone(library, looks_closely=True).values()
        profiles = [p for p in everyone if not p.is_shipped or _has_own_card(p)]
        taken = {p.card_path for p in profiles} | {
            library.characters.paths()[p.stem] for p in profiles
        }
        others = [
            (kind, stem)
            for kind, file_set in library.file_sets.items()
            for stem, path in file_set.paths().items()
            if path not in taken
        ]
        shipped = (path.stem for path in (SHIPPED / "characters").glob("*.toml"))
        hidden = [stem for stem in shipped if stem not in library.characters.paths()]
        people = (keepsakes.of_character(library, profile) for profile in profiles)
        bundle.write(archive, chain(_own(library, others), people), hidden)


def _has_own_card(profile: Profile) -> bool:
    return bool(profile.card_path and not profile.card_path.is_relative_to(SHIPPED))
