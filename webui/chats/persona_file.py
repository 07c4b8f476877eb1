"""Personas in the form of SillyTavern's backup of them, which its settings share."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tapster.native.errors import RequestError
from tapster.presets.files.writing import as_json
from tapster.presets.settings.forms import Json
from tapster.webui.chats.personas import Personas
from tapster.webui.chats.records import Persona

PERSONAS_PLACE = "tapster/personas.json"
_OWN_AVATAR = re.compile(r"([0-9a-f]{16}|first)\.png")
_MOST_TILE_BYTES = 2**20


def as_persona_picture(raw: bytes) -> bytes:
    # Imported here, to keep Pillow out of the server's memory.
    from tapster.presets.importing.pictures import as_tile

    try:
        tile = as_tile(raw, 400)
    except ValueError as error:
        raise RequestError(f"The persona was not saved: {error}.") from error
    # So that it loses nothing however often it is exported and imported.
    is_own = raw[8:12] == b"WEBP" and len(raw) < _MOST_TILE_BYTES and b"EXIF" not in raw
    return raw if is_own else tile


def write_personas(personas: Iterable[Persona]) -> bytes:
    by_avatar = {f"{persona.id}.png": persona for persona in personas}
    descriptions = {
        avatar: {"description": persona.description, "position": 0}
        | ({"picture": base64.b64encode(persona.picture).decode()} if persona.picture else {})
        for avatar, persona in by_avatar.items()
    }
    return as_json(
        {
            "personas": {avatar: persona.name for avatar, persona in by_avatar.items()},
            "persona_descriptions": descriptions,
            "default_persona": next((a for a, p in by_avatar.items() if p.is_usual), None),
        }
    )


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str:
    return str(value or "").encode(errors="replace").decode()


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]


def read_personas(
    document: Json, find_picture: Callable[[str], bytes | None] = lambda _: None
) -> dict[str, Persona]:
    """By the names of their pictures' files, which SillyTavern knows them by."""
    personas = {}
    for avatar, name in _table(document.get("personas")).items():
        details = _table(_table(document.get("persona_descriptions")).get(avatar))
        own, picture = _OWN_AVATAR.fullmatch(avatar), b""
        with suppress(ValueError, RequestError):
            raw = base64.b64decode(_text(details.get("picture"))) or find_picture(avatar)
            picture = as_persona_picture(raw) if raw else b""
        is_usual = avatar == document.get("default_persona")
        identity = own[1] if own else _digest(avatar)
        description = _text(details.get("description"))
        personas[avatar] = Persona(_text(name), description, is_usual, identity, picture)
    return personas


def merge_personas(store: Personas, arrivals: Iterable[Persona]) -> tuple[dict[str, str], int]:
    """None is replaced. Gives the ids that they have here by their own, and how many are new."""
    stored = {persona.id: persona for persona in store.all()}
    ids, count_before = {}, len(stored)
    # Of those that come to an empty store, the first is the usual one.
    for arrival in sorted(arrivals, key=lambda persona: not persona.is_usual):
        texts, present = (arrival.name, arrival.description), stored.get(arrival.id)
        is_other = present and (present.name, present.description) != texts
        persona = replace(arrival, id=_digest(arrival.id, *texts)) if is_other else arrival
        ids[arrival.id] = persona.id
        if persona.id not in stored:
            store.put(persona)
            stored[persona.id] = persona
    return ids, len(stored) - count_before
