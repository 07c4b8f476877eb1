"""New chats: with their greetings, or as a branch of another."""

import time
from dataclasses import replace
from itertools import takewhile

from tapster.presets.building.page_text import expand_message
from tapster.presets.files.library import Library
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.records import Chat, Line, Swipe
from tapster.webui.chats.store import ChatStore


def start(store: ChatStore, library: Library, chat: Chat) -> Chat:
    cast = Cast.of(chat, store, library)
    speakers = [profile for _, profile in cast.members] or filter(None, [cast.host])
    lines, variables = [], chat.variables
    for speaker in speakers:
        setup = replace(cast.setup(speaker), variables=variables)
        texts = filter(None, (speaker.card.first_mes, *speaker.card.alternate_greetings))
        if greetings := [expand_message(library, setup, text) for text in texts]:
            variables = greetings[0][1]
            line = Line("assistant", tuple(Swipe(text) for text, _ in greetings), sent=time.time())
            named = replace(line, speaker=speaker.char, character=speaker.id)
            lines.append(named if chat.members else line)
    title = chat.title or time.strftime(f"{'Story' if chat.is_story else 'Chat'} of %d %B")
    return store.create(replace(chat, title=title, variables=variables), lines)


def branch(store: ChatStore, chat: Chat, last: Line, new_id: str) -> Chat:
    """A copy up to `last`, which shares nothing with the original."""
    kept = takewhile(lambda line: line.position <= last.position, store.lines.forwards(chat.id))
    title = f"{chat.title.removesuffix(' (branch)')} (branch)"
    copy = replace(chat, id=new_id, title=title, parent=chat.id)
    return store.create(copy, (store.pictures.loaded(chat.id, line) for line in kept))
