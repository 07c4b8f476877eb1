"""Renames, copies and deletes characters."""

from itertools import count

from tapster.presets.files import keepsakes, recycling, roster
from tapster.presets.files.cards import set_field
from tapster.presets.files.draft import Draft, is_card_shared, remove_preset
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.writing import changing


def rename(library: Library, identity: str, name: str) -> None:
    with changing(library, "The character was not renamed"):
        if (profile := roster.require(library, identity)).name == name.strip():
            return
        draft = Draft(library, profile)
        draft.require_free(name.strip())
        draft.rename(name.strip())
        draft.save()


def duplicate(library: Library, identity: str) -> str:
    """Returns the copy's id. It has a card of its own, and shares lorebooks and presets."""
    with changing(library, "The character was not copied"):
        profile = roster.require(library, identity)
        taken = {other.name.casefold() for other in roster.everyone(library).values()}
        names = (f"{profile.name} {number}" for number in count(2))
        name = next(name for name in names if name.casefold() not in taken)
        draft = Draft(library, profile)
        draft.begin(name)
        # The texts that find the original in a prompt must go on finding it.
        draft.preset.put("match", None)
        if draft.new_card:
            set_field(draft.card, "name", name)
        draft.save()
        return draft.id


def delete(library: Library, identity: str) -> str:
    """With its card and portrait, unless another uses them. Gives the id to undo it by."""
    with changing(library, "The character was not deleted"):
        profile = roster.require(library, identity)
        card = None if is_card_shared(library, profile) else profile.card_path
        undo_id = recycling.keep(library, keepsakes.of_character(library, profile), "deleted")
        remove_preset(library, profile.stem)
        if card and not card.is_relative_to(SHIPPED):
            card.unlink()
            card.with_suffix(".png").unlink(missing_ok=True)
        return undo_id
