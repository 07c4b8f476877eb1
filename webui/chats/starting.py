"""New chats: with their greetings, or as a branch of another."""

import re
import time
from dataclasses import replace
from itertools import count, takewhile

from tapster.presets.building.page_text import expand_message
from tapster.presets.files.library import Library
from tapster.presets.files.roster import Profile
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.records import Chat, Line, Swipe
from tapster.webui.chats.store import ChatStore
from tapster.webui.limits import MOST_MEMBERS


def _greetings(cast: Cast, speaker: Profile, variables: dict[str, str]) -> tuple[Swipe, ...]:
    setup = replace(cast.setup(speaker), variables=variables)
    texts = filter(None, (speaker.card.first_mes, *speaker.card.alternate_greetings))
    expanded = (expand_message(cast.library, setup, text) for text in texts)
    return tuple(Swipe(text, variables=after) for text, after in expanded)


def start(store: ChatStore, library: Library, chat: Chat) -> Chat:
    cast = Cast.of(chat, store, library)
    speakers = [profile for _, profile in cast.members] or filter(None, [cast.host])
    lines, variables = [], chat.variables
    for speaker in speakers:
        if swipes := _greetings(cast, speaker, variables):
            variables = swipes[0].variables or {}
            line = Line("assistant", swipes, character=speaker.id, sent=time.time())
            lines.append(cast.signed(line))
    title = chat.title or time.strftime(f"{'Story' if chat.is_story else 'Chat'} of %d %B")
    return store.create(replace(chat, title=title, variables=variables, greeted=cast.user), lines)


def greet_again(store: ChatStore, cast: Cast) -> list[int]:
    """If the user has taken another name before anything was said. Gives the messages' ids."""
    chat, changed = cast.chat, []
    if chat.greeted in ("", cast.user):
        return []
    variables: dict[str, str] = {}
    for line in store.lines.first(chat.id, MOST_MEMBERS):
        speaker = cast.everyone.get(line.character)
        swipes = _greetings(cast, speaker, variables) if speaker else ()
        if len(swipes) == len(line.swipes):
            for number, swipe in enumerate(swipes):
                store.lines.choose(chat.id, line.id, number, swipe)
            store.lines.choose(chat.id, line.id, line.chosen)
            variables = swipes[line.chosen].variables or {}
            changed.append(line.id)
    store.change(chat.id, lambda chat: replace(chat, greeted=cast.user, variables=variables))
    return changed


def branch(store: ChatStore, chat: Chat, last: Line, new_id: str) -> Chat:
    """A copy up to `last`, which shares nothing with the original."""
    kept = takewhile(lambda line: line.position <= last.position, store.lines.forwards(chat.id))
    stem, taken = re.sub(r" \(branch( \d+)?\)$", "", chat.title), {c.title for c in store.chats()}
    titles = (f"{stem} (branch{f' {number}' * (number > 1)})" for number in count(1))
    copy = replace(
        chat,
        id=new_id,
        title=next(title for title in titles if title not in taken),
        parent=chat.id,
        origin="",
        variables=chat.variables if last.swipe.variables is None else last.swipe.variables,
    )
    return store.create(copy, (store.pictures.loaded(chat.id, line) for line in kept))
