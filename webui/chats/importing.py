"""Stores a chat file, and finds the characters who speak in it."""

import hashlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tapster.presets.building.macros import expand
from tapster.presets.files import roster
from tapster.presets.files.library import Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.roster import Profile
from tapster.presets.importing.outcome import AlreadyStored, Companions
from tapster.webui.chats import jsonl
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.jsonl import ChatFile, FindPicture
from tapster.webui.chats.records import Chat, Line
from tapster.webui.chats.store import ChatStore


@dataclass(frozen=True)
class Arrival:
    """A chat file, with what its place in a folder or the user's choice tells of it."""

    file_name: str
    raw: bytes = field(repr=False)
    # The id of the character whose chat it is.
    host: str = ""
    # Its group, as SillyTavern keeps that apart from the chat.
    group: Chat | None = None
    lorebooks: tuple[str, ...] = ()
    updated: float = 0
    find_picture: FindPicture = lambda _: None


class ChatIsStored(AlreadyStored):
    def __init__(self, chat: Chat) -> None:
        super().__init__(f"It has been imported before, as {chat.title!r}.")
        self.chat = chat


class _Speakers:
    def __init__(self, library: Library, companions: Companions, file: ChatFile) -> None:
        self._library, self._everyone = library, roster.everyone(library)
        arrived = companions.characters
        by_card = {
            id: arrived[avatar]
            for id, avatar in file.avatars.items()
            if avatar in arrived and id not in self._everyone
        }
        self._ids = ChainMap(arrived, by_card)
        self._by_name: dict[str, Profile | None] = {}

    def by_id(self, reference: str) -> Profile | None:
        return self._everyone.get(self._ids.get(reference, reference))

    def find(self, reference: str, name: str) -> Profile | None:
        if profile := self.by_id(reference):
            return profile
        if name not in self._by_name:
            self._by_name[name] = roster.named(self._library, name) if name else None
        return self._by_name[name]


def import_chat(
    store: ChatStore,
    library: Library,
    arrival: Arrival,
    companions: Companions,
    *,
    may_repeat: bool = False,
) -> tuple[Chat, str]:
    """Gives the chat and a report. Raises `ChatIsStored`."""
    origin = hashlib.sha256(arrival.raw).hexdigest()
    if not may_repeat and (stored := store.imported_from(origin)):
        raise ChatIsStored(stored)
    file = jsonl.read_chat(arrival.raw, Path(arrival.file_name).stem)
    chat, speakers = file.chat, _Speakers(library, companions, file)
    if (group := arrival.group) and not file.is_own:
        chat = replace(chat, members=group.members, turn_order=group.turn_order, title=group.title)
    found = [(member, speakers.find(member.character, member.name)) for member in chat.members]
    known = {profile.id: member for member, profile in found if profile}
    if arrival.host and len(known) < 2:
        known = {}
    host = speakers.by_id(arrival.host) if arrival.host and not known else None
    if not host and (file.is_own or not chat.members):
        host = speakers.find(chat.character, chat.character_name)
    host = None if chat.is_story else host
    missing = [member.name for member, profile in found if member.name and not profile]
    chat = replace(
        companions_followed(chat, arrival.lorebooks, companions),
        character=host.id if host else "",
        character_name=host.char if host else chat.character_name,
        members=tuple(replace(member, character=id) for id, member in known.items()),
        persona=_persona(store, file, companions),
        origin=origin,
    )
    by_name = {member.name: member.character for member in chat.members}
    by_name |= {file.chat.character_name: host.id} if host else {}
    renamed = {m.character: p.id for m, p in found if p and m.character}
    renamed |= {file.chat.character: host.id} if host and file.chat.character else {}
    lines = _attributed(file, arrival, speakers, renamed, by_name)
    cast = Cast.of(chat, store, library)
    signed = (line if line.speaker else cast.signed(line) for line in lines)
    report = _report(chat, missing)
    if file.has_idle_note:
        report += " Its author's note was switched off, so it is not in force here."
    return store.create(chat, signed, arrival.updated), report


def companions_followed(chat: Chat, more_books: tuple[str, ...], companions: Companions) -> Chat:
    """With its files under the names that they were stored under."""
    books = (
        companions.stem("lorebooks", file_stem(name)) for name in (*chat.lorebooks, *more_books)
    )
    sampler = chat.sampler and companions.stem("samplers", chat.sampler)
    return replace(chat, lorebooks=tuple(dict.fromkeys(books)), sampler=sampler)


def _persona(store: ChatStore, file: ChatFile, companions: Companions) -> str:
    personas, wanted = store.personas.all(), file.chat.persona
    wanted = companions.personas.get(wanted, wanted)
    namesakes = [p.id for p in personas if p.name and p.name == file.persona_name]
    return wanted if any(p.id == wanted for p in personas) else next(iter(namesakes), "")


def _attributed(
    file: ChatFile,
    arrival: Arrival,
    speakers: _Speakers,
    renamed: Mapping[str, str],
    by_name: Mapping[str, str],
) -> Iterator[Line]:
    for number, line in enumerate(file.lines(arrival.find_picture)):
        if line.role != "assistant":
            yield replace(line, character="")
            continue
        other = speakers.by_id(line.character)
        character = renamed.get(line.character) or (other.id if other else "")
        if not (character or (file.is_own and line.character)):
            character = by_name.get(line.speaker, "")
        if number == 0 and not file.is_own:
            # SillyTavern fills in a greeting's names only once it is shown.
            names = {"char": line.speaker, "user": file.persona_name or "User"}
            swipes = (replace(swipe, text=expand(swipe.text, names)) for swipe in line.swipes)
            line = replace(line, swipes=tuple(swipes))
        yield replace(line, character=character)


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
