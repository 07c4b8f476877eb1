"""Adds a preset's card, lore and notes to a scene."""

import re

from tapster.native.backend import TokenCounter
from tapster.native.chat import Message
from tapster.presets.building.lore import activate
from tapster.presets.building.macros import expand
from tapster.presets.building.scene import Scene
from tapster.presets.files.cards import Card
from tapster.presets.files.library import Preset
from tapster.presets.files.lorebooks import LoreEntry, Position

_LORE_SHARE = 0.25
_EXAMPLE_START = re.compile(r"<START>", re.IGNORECASE)


async def add_character(
    scene: Scene,
    preset: Preset,
    card: Card | None,
    room: int,
    counter: TokenCounter,
) -> list[LoreEntry]:
    """Returns the lore that fired."""
    character = preset.character
    values = scene.names
    values["persona"] = expand(character.persona, values)
    scene.story["persona"] = values["persona"]
    post_history = expand(character.post_history, values)
    if card:
        post_history = _add_card(scene, card, values, character.system_prompt, post_history)
    chat = [scene.labelled(message) for message in scene.history]
    entries = (*(card.lore if card else ()), *preset.lore)
    fired = await activate(entries, chat, values, int(room * _LORE_SHARE), counter)
    _place_lore(scene, fired)

    note = character.note
    parts = (
        _joined(fired, Position.BEFORE_NOTE),
        expand(note.text, values),
        _joined(fired, Position.AFTER_NOTE),
    )
    scene.inserts += [
        (note.depth, Message(role=note.role, content="\n".join(filter(None, parts)))),
        (0, Message(role="system", content=post_history)),
    ]
    scene.inserts = [(depth, message) for depth, message in scene.inserts if message.content]
    return fired


def _add_card(
    scene: Scene, card: Card, values: dict[str, str], system_prompt: str, post_history: str
) -> str:
    """Returns the post-history prompt, which a card may replace."""
    for field in ("description", "personality", "scenario"):
        scene.story[field] = values[field] = expand(getattr(card, field), values)
    original = expand(system_prompt, values)
    scene.story["system"] = expand(card.system_prompt, values | {"original": original}) or original
    blocks = _EXAMPLE_START.split(expand(card.mes_example, values))
    scene.examples[:0] = filter(None, (_example(block, scene) for block in blocks))
    is_greeted = any(message.role == "assistant" for message in scene.history[:1])
    if card.first_mes and scene.wants_greeting and not is_greeted:
        scene.history.insert(0, Message(role="assistant", content=expand(card.first_mes, values)))
    deep = card.depth_prompt
    scene.inserts.append((deep.depth, Message(role=deep.role, content=expand(deep.prompt, values))))
    return (
        expand(card.post_history_instructions, values | {"original": post_history}) or post_history
    )


def _example(block: str, scene: Scene) -> list[Message]:
    speaker = rf"(?m)^({re.escape(scene.user)}|{re.escape(scene.char)}):"
    intro, *spoken = (part.strip() for part in re.split(speaker, block))
    turns = [
        Message(role="user" if name == scene.user else "assistant", content=text)
        for name, text in zip(spoken[::2], spoken[1::2], strict=True)
    ]
    return [Message(role="system", content=intro), *turns] if intro else turns


def _joined(fired: list[LoreEntry], position: Position) -> str:
    return "\n".join(entry.content for entry in fired if entry.position == position)


def _place_lore(scene: Scene, fired: list[LoreEntry]) -> None:
    scene.story["wibefore"] = _joined(fired, Position.BEFORE_CHARACTER)
    scene.story["wiafter"] = _joined(fired, Position.AFTER_CHARACTER)
    before, after = (
        _example(_EXAMPLE_START.sub("", _joined(fired, position)), scene)
        for position in (Position.BEFORE_EXAMPLES, Position.AFTER_EXAMPLES)
    )
    scene.examples = list(filter(None, [before, *scene.examples, after]))
    scene.inserts += [
        (entry.depth, Message(role=entry.role, content=entry.content))
        for entry in fired
        if entry.position == Position.AT_DEPTH
    ]
