"""What a character would lose if another card or preset took the place of its own."""

from tapster.presets.files.cards import Card
from tapster.presets.files.lorebooks import LoreEntry
from tapster.presets.files.roster import Profile
from tapster.presets.files.schema import Character
from tapster.presets.importing.outcome import counted
from tapster.presets.importing.pictures import is_same_picture

_WORDS = {
    "first_mes": "greeting",
    "mes_example": "example chats",
    "post_history_instructions": "instructions after the chat",
    "depth_prompt": "note",
}
_IDENTITY = {"id", "name", "former_names", "card"}


def _unnumbered(card: Card) -> list[LoreEntry]:
    return [entry.model_copy(update={"uid": ""}) for entry in card.lore]


def is_same_card(one: Card, other: Card) -> bool:
    """Whatever form each was saved in."""
    apart = {"name": "", "lore": ()}
    is_alike = one.model_copy(update=apart) == other.model_copy(update=apart)
    return is_alike and _unnumbered(one) == _unnumbered(other)


def has_portrait(profile: Profile, portrait: bytes | None) -> bool:
    stored = profile.portrait
    return not portrait or bool(stored and is_same_picture(stored.read_bytes(), portrait))


def lost_with_card(profile: Profile, card: Card, portrait: bytes | None) -> list[str]:
    old, blank = profile.card, Card()
    lost = [
        f"the {_WORDS.get(name, name.replace('_', ' '))}"
        for name, value in old
        if name not in ("name", "lore") and value not in (getattr(card, name), getattr(blank, name))
    ]
    if entries := len(set(_unnumbered(old)) - set(_unnumbered(card))):
        lost.append(counted(entries, "lore entry", "lore entries"))
    return lost + ["the portrait"] * bool(profile.portrait and not has_portrait(profile, portrait))


def lost_with_preset(profile: Profile, file: Character) -> list[str]:
    old = profile.file
    names = (n for n in old.model_fields_set - _IDENTITY if getattr(old, n) != getattr(file, n))
    return [f"the preset's {name.replace('_', ' ')}" for name in sorted(names)]


def warning(lost: list[str]) -> str:
    if not lost:
        return "Replace would lose nothing."
    return f"Replace would lose {', '.join(lost)}. That can be undone."
