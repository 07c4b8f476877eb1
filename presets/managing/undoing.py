"""Puts back what was deleted or replaced. What stands in its place can be had back in turn."""

from dataclasses import replace

from tapster.presets.files import keepsakes, recycling, roster
from tapster.presets.files.keepsakes import FILE, Keepsake, Returning
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.writing import changing, free_stem, write_files
from tapster.presets.managing import stored


def undo(library: Library, id: str) -> Keepsake:
    """Gives it under the stem that it has now."""
    with changing(library, "It was not put back"):
        item = recycling.take(library, id)
        kept = item.kept
        if kept.id:
            returning = Returning(library)
            if present := returning.everyone.get(kept.id):
                recycling.keep(library, keepsakes.of_character(library, present), "replaced")
            returning.add(kept)
            returning.write()
        else:
            kept = _return_file(library, kept, takes_its_place=item.fate == "replaced")
        recycling.discard(library, id)
        return kept


def _return_file(library: Library, kept: Keepsake, *, takes_its_place: bool) -> Keepsake:
    paths = library.file_sets[kept.kind].paths()
    is_taken = kept.stem in paths and not paths[kept.stem].is_relative_to(SHIPPED)
    if is_taken and takes_its_place:
        recycling.keep(library, keepsakes.of_file(library, kept.kind, kept.stem), "replaced")
    elif is_taken:
        kept = replace(kept, stem=free_stem(kept.stem, paths))
    write_files(library.folder, {keepsakes.place_of(kept.kind, kept.stem): kept.files[FILE]})
    if kept.users:
        everyone = roster.everyone(library)
        users = [everyone[user].stem if user in everyone else user for user in kept.users]
        stored.attach(library, kept.kind, kept.stem, users)
    return kept
