"""Character cards: V1, Pygmalion, V2 and V3."""

from itertools import chain
from typing import Any

from tapster.presets.files.lenient import Lenient, Prose, folded, picked
from tapster.presets.files.lorebooks import Count, Keys, LooseRole, LoreEntry, read_lorebook
from tapster.presets.settings.forms import Json


class DepthPrompt(Lenient):
    prompt: Prose = ""
    depth: Count = 4
    role: LooseRole = "system"


class Card(Lenient):
    name: Prose = ""
    nickname: Prose = ""
    description: Prose = ""
    personality: Prose = ""
    scenario: Prose = ""
    first_mes: Prose = ""
    alternate_greetings: tuple[Prose, ...] = ()
    mes_example: Prose = ""
    system_prompt: Prose = ""
    post_history_instructions: Prose = ""
    creator_notes: Prose = ""
    character_version: Prose = ""
    tags: Keys = ()
    depth_prompt: DepthPrompt = DepthPrompt()
    lore: tuple[LoreEntry, ...] = ()


_NAMES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("nickname", "personality", "system_prompt", "post_history_instructions"), ()),
    "alternate_greetings": (),
    "character_version": (),
    "creator_notes": ("creatorcomment",),
    "name": ("charname",),
    "description": ("charpersona",),
    "scenario": ("worldscenario",),
    "first_mes": ("chargreeting",),
    "mes_example": ("exampledialogue",),
}
_TELLTALES = {"firstmes", "mesexample", "personality", "scenario", "charpersona", "chargreeting"}
# A name and a description make a card only in this company: package.json has both too.
_BYSTANDERS = {"avatar", "chat", "createdate", "creator", "data", "fav", "talkativeness", "tags"}
_CARD_KEYS = {
    *_BYSTANDERS,
    *folded(_NAMES),
    *chain(*_NAMES.values()),
    "characterbook",
    "extensions",
}


def set_field(document: Json, field: str, value: object) -> None:
    """In place of every spelling of it, at the top and under "data", where cards repeat it."""
    spellings = {field.replace("_", ""), *_NAMES[field]}
    inner = [
        item
        for key, item in document.items()
        if "data" in folded({key: 0}) and isinstance(item, dict)
    ]
    for table in (document, *inner):
        old = [key for key in table if spellings & folded({key: 0}).keys()]
        for key in set(old) - {field}:
            del table[key]
        if old or table is (inner or [document])[-1]:
            table[field] = value


def card_kind(document: Json) -> str | None:
    top = folded(document)
    spec = str(top.get("spec")).lower()
    if spec.startswith("chara_card_"):
        return spec.removeprefix("chara_card_").upper()[:8]
    if "charname" in top and "name" not in top:
        return "Pygmalion"
    fields = top.keys() | folded(top.get("data")).keys()
    is_card = _TELLTALES & fields or {"name", "description"} <= fields <= _CARD_KEYS
    return "V1" if is_card else None


def read_card(document: Any) -> Card:
    top = folded(document)
    fields = top | {key: value for key, value in folded(top.get("data")).items() if value != ""}
    book = folded(fields.get("characterbook"))
    extras = {
        "tags": fields.get("tags", ()),
        "depth_prompt": folded(folded(fields.get("extensions")).get("depthprompt")),
        "lore": read_lorebook(book) if isinstance(book.get("entries"), list | dict) else (),
    }
    card = Card.model_validate(picked(fields, _NAMES) | extras)
    if not card.name:
        raise ValueError("the card has no name")
    return card


def new_card(name: str) -> Json:
    data: Json = {field: "" for field in (*_NAMES, "creator") if field != "nickname"}
    data |= {"name": name, "alternate_greetings": [], "tags": [], "extensions": {}}
    return {"spec": "chara_card_v2", "spec_version": "2.0", "data": data}


def as_current_card(document: Json) -> Json:
    """As V2 or V3, spelled as their specs have it. A card that is one already stays as it is."""
    data, card = document.get("data"), read_card(document)
    if document.get("spec") and isinstance(data, dict) and data.get("name") == card.name:
        return document
    current = new_card(card.name)
    own = {*folded(_NAMES), *chain(*_NAMES.values()), "data", "spec", "specversion"}
    for table in (document, folded(document).get("data")):
        others = table.items() if isinstance(table, dict) else ()
        current["data"] |= {key: item for key, item in others if not own & folded({key: 0}).keys()}
    current["data"] |= card.model_dump(mode="json", include=set(_NAMES), exclude_defaults=True)
    return current
