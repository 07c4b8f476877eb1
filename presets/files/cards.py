"""Character cards: V1, Pygmalion, V2 and V3."""

from typing import Any

from tapster.presets.files.lenient import Lenient, Prose, folded, picked
from tapster.presets.files.lorebooks import Count, LooseRole, LoreEntry, read_lorebook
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
    depth_prompt: DepthPrompt = DepthPrompt()
    lore: tuple[LoreEntry, ...] = ()


_NAMES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("nickname", "personality", "system_prompt", "post_history_instructions"), ()),
    "alternate_greetings": (),
    "name": ("charname",),
    "description": ("charpersona",),
    "scenario": ("worldscenario",),
    "first_mes": ("chargreeting",),
    "mes_example": ("exampledialogue",),
}
_TELLTALES = {"firstmes", "mesexample", "personality", "scenario", "charpersona", "chargreeting"}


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
    is_card = _TELLTALES & fields or ({"name", "description"} <= fields and "entries" not in fields)
    return "V1" if is_card else None


def read_card(document: Any) -> Card:
    top = folded(document)
    fields = top | {key: value for key, value in folded(top.get("data")).items() if value != ""}
    book = folded(fields.get("characterbook"))
    extras = {
        "depth_prompt": folded(folded(fields.get("extensions")).get("depthprompt")),
        "lore": read_lorebook(book) if isinstance(book.get("entries"), list | dict) else (),
    }
    card = Card.model_validate(picked(fields, _NAMES) | extras)
    if not card.name:
        raise ValueError("the card has no name")
    return card
