"""Stores a chat file, and finds the characters who speak in it by their names."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tapster.presets.files import roster
from tapster.presets.files.library import Library
from tapster.presets.files.roster import Profile
from tapster.webui.chats import jsonl
from tapster.webui.chats.database import Database
from tapster.webui.chats.records import Chat, Line
from tapster.webui.chats.store import ChatStore


def import_chat(
    store: ChatStore, library: Library, file_name: str, raw: bytes, host: Profile | None = None
) -> tuple[Chat, str]:
    """Gives the chat and a report. `host` is the character that the user chose for it."""
    chat, lines = jsonl.read_chat(raw, "", Path(file_name).stem)
    found = {member.name: roster.named(library, member.name) for member in chat.members}
    known = {name: profile for name, profile in found.items() if profile}
    if len({profile.id for profile in known.values()}) < 2 and host:
        known = {}
    members = {
        known[member.name].id: replace(member, character=known[member.name].id)
        for member in chat.members
        if member.name in known
    }
    if chat.character_name and not (host or members):
        host = roster.named(library, chat.character_name)
    host = None if members or chat.is_story else host
    personas = {persona.name: persona.id for persona in store.personas.all() if persona.name}
    chat = replace(
        chat,
        character=host.id if host else "",
        character_name=host.char if host else chat.character_name,
        members=tuple(members.values()),
        persona=personas.get(chat.persona, ""),
    )
    chat = store.create(chat, _attributed(lines, known))
    missing = [name for name, profile in found.items() if name and not profile]
    return chat, f"{Path(file_name).name}: {_report(chat, missing)}"


def _attributed(lines: Iterable[Line], known: dict[str, Profile]) -> Iterator[Line]:
    for line in lines:
        yield replace(line, character=known[line.speaker].id) if line.speaker in known else line


def _report(chat: Chat, missing: list[str]) -> str:
    if chat.members:
        what = f"a group chat with {', '.join(member.name for member in chat.members)}"
    elif chat.character:
        what = f"a chat with {chat.character_name}"
    else:
        what = "a story" if chat.is_story else "a chat with no character"
        missing = missing or list(filter(None, [chat.character_name]))
    if not missing:
        return f"added {what}."
    return (
        f"added {what}. No character here is called {' or '.join(missing)}. "
        "Import the card, and choose it in the chat's Settings."
    )


def import_chat_file(library: Library, file_name: str, raw: bytes) -> str:
    """For the command line. SQLite lets it write while a server has the file open."""
    library.folder.mkdir(parents=True, exist_ok=True)
    with closing(Database(library.folder)) as database:
        return import_chat(ChatStore(database), library, file_name, raw)[1]
