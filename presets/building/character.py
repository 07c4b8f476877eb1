"""Adds a preset's card, lore and notes to a scene."""

import asyncio
import re
from collections import defaultdict

from tapster.native.backend import TokenCounter
from tapster.native.chat import Message, Role
from tapster.presets.building.lore import activate
from tapster.presets.building.lore_scan import Setting
from tapster.presets.building.scene import Scene
from tapster.presets.files.cards import Card
from tapster.presets.files.library import Preset
from tapster.presets.files.lorebooks import ROLES, LoreEntry, Position

_LORE_SHARE = 0.25
_EXAMPLE_START = re.compile(r"<START>", re.IGNORECASE)
# SillyTavern's words for what a request is for.
_TRIGGERS = {"continuation": "continue", "impersonation": "impersonate", "task": "quiet"}
# A swipe cannot be told from a first try.
_NEW_REPLY = {"normal", "swipe", "regenerate"}
# Each switch of a lore entry that scans more than the chat, with the macro for that text.
_SOURCES = {
    "match_persona_description": "persona",
    "match_character_description": "description",
    "match_character_personality": "personality",
    "match_character_depth_prompt": "chardepthprompt",
    "match_scenario": "scenario",
    "match_creator_notes": "creatornotes",
}


async def add_character(
    scene: Scene,
    preset: Preset,
    card: Card | None,
    room: int,
    counter: TokenCounter,
) -> list[LoreEntry]:
    """Returns the lore that fired."""
    entries = await asyncio.to_thread(_add_card, scene, preset, card)
    said = [m for m in scene.history if m.content or m.role != "assistant"] if entries else []
    chat = [scene.labelled(message) for message in said]
    replies = [place for place, message in enumerate(said) if place and message.role == "assistant"]
    sources = {switch: scene.values.get(name, "") for switch, name in _SOURCES.items()}
    setting = Setting(scene.names | scene.values, scene.variables, sources)
    fired = await activate(entries, chat, replies, setting, int(room * _LORE_SHARE), counter)
    await asyncio.to_thread(_add_notes, scene, preset, card or Card(), fired)
    return fired


def describe(scene: Scene, preset: Preset | None, card: Card) -> None:
    """Gives the scene's macros their values. A text may quote those that come before it here."""
    spoken = [message for message in scene.history if message.content and message.role != "system"]
    by_role = {message.role: message.content for message in spoken}
    texts = {
        "persona": preset.character.persona if preset else "",
        "description": card.description,
        "personality": card.personality,
        "scenario": card.scenario,
        "mesexamplesraw": card.mes_example,
        "chardepthprompt": card.depth_prompt.prompt,
    }
    scene.values |= dict.fromkeys(texts, "") | {
        "creatornotes": card.creator_notes,
        "charversion": card.character_version,
        "lastmessage": spoken[-1].content if spoken else "",
        "lastusermessage": by_role.get("user", ""),
        "lastcharmessage": by_role.get("assistant", ""),
        "lastmessageid": str(len(spoken) - 1) if spoken else "",
    }
    for name, text in texts.items():
        scene.values[name] = scene.expand(text)
    scene.values["mesexamples"] = scene.values["mesexamplesraw"]


def _own_text(preset: Preset, key: str) -> str:
    """The character's file's, or else the format's, or else the usual one."""
    layers = (preset.character, preset.format)
    setter = next((layer for layer in layers if layer and key in layer.model_fields_set), None)
    return str(getattr(setter or preset.character, key))


def _add_card(scene: Scene, preset: Preset, card: Card | None) -> list[LoreEntry]:
    """Returns the lore that is meant for this character and this kind of request."""
    describe(scene, preset, card or Card())
    scene.story["persona"] = scene.values["persona"]
    if card:
        for field in ("description", "personality", "scenario"):
            scene.story[field] = scene.values[field]
        original = scene.expand(_own_text(preset, "system_prompt"))
        scene.story["system"] = scene.expand(card.system_prompt, original=original) or original
        blocks = _EXAMPLE_START.split(scene.values["mesexamplesraw"])
        scene.examples[:0] = filter(None, (_example(block, scene) for block in blocks))
        is_greeted = any(message.role == "assistant" for message in scene.history[:1])
        if card.first_mes and scene.wants_greeting and not is_greeted:
            scene.history.insert(0, Message(role="assistant", content=scene.expand(card.first_mes)))
    triggers = {_TRIGGERS[scene.purpose]} if scene.purpose in _TRIGGERS else _NEW_REPLY
    names = {scene.char, preset.character.name, card.name if card else ""}
    return [
        entry
        for entry in (*(card.lore if card else ()), *preset.lore)
        if (not entry.triggers or triggers & set(entry.triggers)) and _is_for(entry, names)
    ]


def _is_for(entry: LoreEntry, names: set[str]) -> bool:
    only = entry.character_filter
    return not only.names or names.isdisjoint(only.names) == only.isexclude


def _example(block: str, scene: Scene) -> list[Message]:
    speakers = "|".join(map(re.escape, (scene.user, scene.char, *scene.group)))
    intro, *spoken = (part.strip() for part in re.split(rf"(?m)^({speakers}):", block))
    turns = [
        Message(role="user", content=text)
        if name == scene.user
        else Message(role="assistant", content=text, name=name if scene.group else "")
        for name, text in zip(spoken[::2], spoken[1::2], strict=True)
    ]
    return [Message(role="system", content=intro), *turns] if intro else turns


def _add_notes(scene: Scene, preset: Preset, card: Card, fired: list[LoreEntry]) -> None:
    texts: dict[Position, list[str]] = defaultdict(list)
    outlets: dict[str, list[str]] = defaultdict(list)
    for entry in fired:
        texts[entry.position].append(entry.content)
        if entry.position == Position.OUTLET:
            outlets[f"outlet::{entry.outlet_name}"].insert(0, entry.content)
    scene.values |= {name: "\n".join(contents) for name, contents in outlets.items()}
    scene.story["wibefore"] = "\n".join(texts[Position.BEFORE_CHARACTER])
    scene.story["wiafter"] = "\n".join(texts[Position.AFTER_CHARACTER])
    before, after = (
        [_example(part, scene) for text in texts[position] for part in _EXAMPLE_START.split(text)]
        for position in (Position.BEFORE_EXAMPLES, Position.AFTER_EXAMPLES)
    )
    scene.examples = list(filter(None, [*before, *scene.examples, *after]))

    note, deep = preset.character.note, card.depth_prompt
    noted = (*texts[Position.BEFORE_NOTE], scene.expand(note.text), *texts[Position.AFTER_NOTE])
    notes = [(note.depth, note.role, "\n".join(filter(None, noted)))]
    others = [(deep.depth, deep.role, scene.values["chardepthprompt"])]
    others += [(e.depth, e.role, e.content) for e in fired if e.position == Position.AT_DEPTH]
    inserts = (
        _joined(notes + others) if preset.format and preset.format.join_notes else others + notes
    )
    scene.inserts += [(at, Message(role=role, content=text)) for at, role, text in inserts if text]
    original = scene.expand(_own_text(preset, "post_history"))
    if last := scene.expand(card.post_history_instructions, original=original) or original:
        role = preset.format.post_history_role if preset.format else "system"
        scene.post_history = Message(role=role, content=last)
        scene.inserts.append((0, scene.post_history))


def _joined(inserts: list[tuple[int, Role, str]]) -> list[tuple[int, Role, str]]:
    """Texts of one depth and role make one message. At a depth, the system's stands last."""
    joined = defaultdict(list)
    for depth, role, text in sorted(inserts, key=lambda item: -ROLES.index(item[1])):
        joined[depth, role].append(text)
    return [
        (depth, role, "\n".join(filter(None, texts))) for (depth, role), texts in joined.items()
    ]
