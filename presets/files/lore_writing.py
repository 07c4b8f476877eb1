"""Writes lore entries under the names that SillyTavern reads, in world info and in a card."""

from typing import Any

from tapster.presets.files.lenient import folded
from tapster.presets.files.lorebooks import ENTRY_NAMES, ROLES, LoreEntry, Position
from tapster.presets.settings.forms import Json

_WORLD_NAMES = {"keys": "key", "secondary_keys": "keysecondary", "enabled": "disable"}
# A card has the other fields under "extensions".
_CARD_TOP = {"content", "comment", "keys", "secondary_keys", "enabled", "constant", "selective"}
_CAMEL_IN_CARDS = {"use_probability", "selective_logic", "character_filter"}


def _camel(field: str) -> str:
    first, *others = field.split("_")
    return first + "".join(map(str.title, others))


def _written(entry: LoreEntry, field: str) -> Any:
    value = getattr(entry, field)
    if field == "role":
        return ROLES.index(value)
    if field == "character_filter":
        return {"names": list(value.names), "tags": [], "isExclude": value.isexclude}
    if isinstance(value, tuple):
        return list(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def write_field(raw: Json, entry: LoreEntry, field: str, *, in_card: bool) -> None:
    """In place of every other spelling. What else `raw` holds stays."""
    spellings = {field.replace("_", ""), *ENTRY_NAMES[field]}
    spellings |= {"disable"} if field == "enabled" else set()
    for table in (raw, raw.get("extensions")):
        for key in list(table) if isinstance(table, dict) else ():
            if table and spellings & folded({key: 0}).keys():
                del table[key]
    value = _written(entry, field)
    if not in_card:
        raw[_WORLD_NAMES.get(field, _camel(field))] = not value if field == "enabled" else value
    elif field in _CARD_TOP or field == "order":
        raw[field.replace("order", "insertion_order")] = value
    else:
        if not isinstance(raw.get("extensions"), dict):
            raw["extensions"] = {}
        raw["extensions"][_camel(field) if field in _CAMEL_IN_CARDS else field] = value
        if field == "position":
            raw[field] = "before_char" if value == Position.BEFORE_CHARACTER else "after_char"


def written_entry(entry: LoreEntry, number: int, *, in_card: bool) -> Json:
    raw: Json = {"id" if in_card else "uid": number}
    for field in ENTRY_NAMES:
        write_field(raw, entry, field, in_card=in_card)
    return raw
