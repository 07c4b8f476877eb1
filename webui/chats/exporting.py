"""A chat as a file: SillyTavern's .jsonl, plain text, or a group with all that it needs there."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tapster.presets.files.names import file_stem
from tapster.presets.managing import packing
from tapster.presets.managing.exporting import Export, export_character
from tapster.webui.chats import jsonl
from tapster.webui.chats.asking import story_text
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.persona_file import PERSONAS_PLACE, write_personas
from tapster.webui.chats.records import Line
from tapster.webui.chats.store import ChatStore

# SillyTavern's numbers for "list order" and "pooled order".
_STRATEGIES = {"all": 1, "one": 3}


def _stem(cast: Cast) -> str:
    return file_stem(f"{cast.heading} {cast.chat.title}")


def _avatars(cast: Cast) -> dict[str, str]:
    """SillyTavern knows a character by the name of its card's file."""
    return {profile.id: f"{profile.stem}.png" for _, profile in cast.members}


def as_jsonl(store: ChatStore, cast: Cast) -> Export:
    chat = cast.chat
    present = {profile.id: profile.char for _, profile in cast.members}
    chat = replace(
        chat,
        character_name=cast.host.name if cast.host else chat.character_name,
        members=tuple(replace(m, name=present.get(m.character, m.name)) for m in chat.members),
    )
    names = {"char": cast.char, "user": cast.user, "persona": chat.persona and cast.persona.name}
    data = jsonl.write_chat(chat, _lines(store, cast, _avatars(cast)), names, _avatars(cast))
    return Export(f"{_stem(cast)}.jsonl", data, "application/jsonl", ())


def _lines(store: ChatStore, cast: Cast, avatars: Mapping[str, str]) -> Iterator[Line]:
    for line in store.lines.forwards(cast.chat.id):
        if avatar := avatars.get(cast.character_of(line)):
            # With these SillyTavern shows the portrait, and knows who writes another version.
            whose = {"original_avatar": avatar, "force_avatar": f"/characters/{avatar}"}
            line = replace(line, speaker=cast.name_of(line), imported=line.imported | whose)
        yield store.pictures.loaded(cast.chat.id, line)


def as_text(store: ChatStore, cast: Cast) -> Export:
    lines = (line for line in store.lines.forwards(cast.chat.id) if not line.is_hidden)
    if cast.chat.is_story:
        text = story_text(lines)
    else:
        text = "\n\n".join(f"{cast.name_of(line)}: {line.swipe.text}" for line in lines)
    return Export(f"{_stem(cast)}.txt", f"{text}\n".encode(), "text/plain", ())


def as_group(store: ChatStore, cast: Cast) -> Export:
    """SillyTavern imports no groups, so this is laid out as its folder for a user is.

    One more folder has what a card has no place for, and Tapster reads the members from there.
    """
    chat, avatars = cast.chat, _avatars(cast)
    # Its ids for groups are digits.
    group_id = str(int(chat.id, 16))
    group = {
        "id": group_id,
        "name": chat.title,
        "members": list(avatars.values()),
        "disabled_members": [avatars[who.id] for member, who in cast.members if member.is_muted],
        "activation_strategy": _STRATEGIES[chat.turn_order],
        "generation_mode": 0,
        "chat_id": group_id,
        "chats": [group_id],
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(f"groups/{group_id}.json", json.dumps(group, indent=2))
        archive.writestr(f"group chats/{group_id}.jsonl", as_jsonl(store, cast).data)
        for character, avatar in avatars.items():
            card = export_character(cast.library, character, "png")
            archive.writestr(f"characters/{avatar}", card.data)
        files = [("samplers", chat.sampler), *(("lorebooks", book) for book in chat.lorebooks)]
        packing.pack(archive, cast.library, list(avatars), files)
        if chat.persona:
            archive.writestr(PERSONAS_PLACE, write_personas([cast.persona]))
    return Export(f"{_stem(cast)}.zip", file.getvalue(), "application/zip", ())
