"""One zip of all that the user has made, which can be written while Tapster runs."""

import hashlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import IO

from tapster.native.errors import Unavailable
from tapster.presets.files.library import Library
from tapster.presets.importing.outcome import Companions
from tapster.presets.managing.packing import pack_everything
from tapster.webui.chats.database import FILE_NAME, Database
from tapster.webui.chats.importing import companions_followed
from tapster.webui.chats.persona_file import merge_personas
from tapster.webui.chats.records import Chat, Line
from tapster.webui.chats.store import ChatStore
from tapster.webui.moving.reports import Tally

CHATS_PLACE = f"tapster/{FILE_NAME}"


def write_backup(file: IO[bytes], library: Library, store: ChatStore) -> None:
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        tempfile.TemporaryDirectory() as scratch,
    ):
        pack_everything(archive, library)
        store.database.copy_to(copy := Path(scratch, FILE_NAME))
        archive.write(copy, CHATS_PLACE)


def restore_chats(file: IO[bytes], store: ChatStore, companions: Companions, tally: Tally) -> None:
    """No chat is replaced. One that has changed since comes back beside it."""
    with tempfile.TemporaryDirectory() as scratch, closing(Database(Path(scratch))) as database:
        with Path(scratch, FILE_NAME).open("wb") as copy:
            shutil.copyfileobj(file, copy)
        saved = ChatStore(database)
        try:
            personas, chats = saved.personas.all(), saved.chats()
        except (Unavailable, TypeError, IndexError) as error:
            raise ValueError("its chats are damaged, or come from a newer Tapster") from error
        companions.personas, tally.stored["personas"] = merge_personas(store.personas, personas)
        # A chat that has chosen no persona must stay with the one that was usual there.
        usual = companions.personas[personas[0].id] if personas else ""
        stand_in = "" if usual == store.personas.or_usual("").id else usual
        for chat in chats:
            own_id, present = chat.id, store.find(chat.id)
            if present and not _is_unchanged(present, store, chat, saved):
                digest = hashlib.sha256(f"{chat.id} {chat.updated}".encode()).hexdigest()
                chat = replace(chat, id=digest[:16], title=f"{chat.title} (from a backup)")
                present = store.find(chat.id)
            if present:
                tally.present += 1
                continue
            lines = (_followed(line, companions) for line in _lines(saved, own_id))
            store.create(_as_here(chat, companions, stand_in), lines, chat.updated)
            tally.stored["chats"] += 1


def _lines(store: ChatStore, chat_id: str) -> Iterator[Line]:
    return (store.pictures.loaded(chat_id, line) for line in store.lines.forwards(chat_id))


def _is_unchanged(chat: Chat, store: ChatStore, saved_chat: Chat, saved: ChatStore) -> bool:
    if chat.updated == saved_chat.updated:
        return True
    pairs = zip_longest(store.lines.forwards(chat.id), saved.lines.forwards(chat.id))
    is_alike = replace(chat, updated=saved_chat.updated) == saved_chat
    return is_alike and all(one and other and one.swipes == other.swipes for one, other in pairs)


def _followed(line: Line, companions: Companions) -> Line:
    return replace(line, character=companions.characters.get(line.character, line.character))


def _as_here(chat: Chat, companions: Companions, usual_persona: str) -> Chat:
    ids = companions.characters
    return replace(
        companions_followed(chat, (), companions),
        character=ids.get(chat.character, chat.character),
        members=tuple(
            replace(m, character=ids.get(m.character, m.character)) for m in chat.members
        ),
        persona=companions.personas.get(chat.persona, "" if chat.is_story else usual_persona),
    )
