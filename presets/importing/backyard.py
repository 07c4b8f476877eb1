"""Converts Backyard AI's archive of a character, .byaf, to a card."""

import posixpath
import re
from collections.abc import Callable
from typing import Any

from tapster.presets.files.cards import new_card
from tapster.presets.files.lorebooks import split_keys
from tapster.presets.settings.forms import Json

MANIFEST = "manifest.json"
_MOST_SCENARIOS = 200
_NAME = re.compile(r"(?<!\{)#?\{(character|user)\}(?!\})", re.IGNORECASE)


def _text(value: Any) -> str:
    macros = {"character": "{{char}}", "user": "{{user}}"}
    return _NAME.sub(lambda found: macros[found[1].lower()], str(value or ""))


def _listed(value: Any, kind: type = dict) -> list[Any]:
    return [item for item in value if isinstance(item, kind)] if isinstance(value, list) else []


def read(document_at: Callable[[str], Json]) -> tuple[Json, str, tuple[str, ...]]:
    """The card, the place of its portrait in the archive, and what is left behind."""
    manifest = document_at(MANIFEST)
    if not (places := _listed(manifest.get("characters"), str)):
        raise ValueError("its manifest.json names no character, as that of a .byaf file does")
    character = document_at(places[0])
    scenarios = list(map(document_at, _listed(manifest.get("scenarios"), str)[:_MOST_SCENARIOS]))
    first = next(iter(scenarios), {})
    greetings = (_text(m.get("text")) for s in scenarios for m in _listed(s.get("firstMessages")))
    greeting, *others = [*dict.fromkeys(filter(None, greetings))] or [""]
    examples = (_text(message.get("text")) for message in _listed(first.get("exampleMessages")))
    card = new_card(str(character.get("name") or character.get("displayName") or ""))
    card["data"] |= {
        "description": _text(character.get("persona")),
        "scenario": _text(first.get("narrative")),
        "system_prompt": _text(first.get("formattingInstructions")),
        "first_mes": greeting,
        "alternate_greetings": others,
        "mes_example": "\n".join(f"<START>\n{text}" for text in examples if text),
    }
    if entries := [
        {"keys": split_keys(_text(item.get("key"))), "content": _text(item.get("value"))}
        for item in _listed(character.get("loreItems"))
    ]:
        card["data"]["character_book"] = {"extensions": {}, "entries": entries}
    left = {
        "its other characters": len(places) > 1,
        "its chats": any(scenario.get("messages") for scenario in scenarios),
        "all but the greetings of its other scenarios": len(scenarios) > 1,
    }
    lost = ", ".join(what for what, is_there in left.items() if is_there)
    icons = [str(image.get("path")) for image in _listed(character.get("images"))]
    icon = icons and posixpath.normpath(posixpath.join(posixpath.dirname(places[0]), icons[0]))
    return card, icon or "", (f"Left out: {lost}.",) if lost else ()
