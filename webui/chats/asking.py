"""Turns a stored chat into the request for its next reply."""

from collections.abc import Iterable
from typing import Literal

from tapster.native.request import Message, Request, Sampling
from tapster.presets.casting import Direction
from tapster.presets.files.schema import Note
from tapster.webui.chats.records import Chat, Line

# reply: a new message. swipe and regenerate: another version of the last, added or in its place.
Kind = Literal["reply", "swipe", "regenerate", "continue", "impersonate"]

# Each holds only where the character's preset and the model's defaults say nothing.
_SAMPLING = Sampling(temperature=0.8, min_p=0.05)
_MAX_TOKENS = 512
# More than any prose has to a token, so that the context is always filled.
_CHARACTERS_PER_TOKEN = 5
# The oldest message that is read changes only this often, since the cut is counted from it.
_STRIDE = 32


def recent_messages(newest_first: Iterable[Line], context: int) -> list[Message]:
    messages: list[Message] = []
    room = _CHARACTERS_PER_TOKEN * context
    for line in newest_first:
        if not line.is_hidden:
            messages.append(Message(role=line.role, content=line.swipe.text, name=line.speaker))
            room -= len(line.swipe.text) + 16
        if room < 0 and line.position % _STRIDE == 0:
            break
    return messages[::-1]


def build(
    chat: Chat,
    messages: list[Message],
    kind: Kind,
    settings: dict[str, str],
    *,
    is_draft: bool = False,
) -> tuple[Request, Direction]:
    if not messages:
        messages = [Message(role="system", content="")]
    elif messages[-1].role == "assistant" and kind not in ("continue", "impersonate"):
        # A last message of the character's would be continued.
        messages = [*messages, Message(role="assistant", content="")]
    request = Request(
        model=chat.model,
        messages=tuple(messages),
        sampling=_SAMPLING,
        max_tokens=_MAX_TOKENS,
        stop=("\n{{user}}:",),
        owner=chat.cache_owner,
        is_draft=is_draft,
    )
    note = Note(text=chat.note, depth=chat.note_depth) if chat.note else None
    user, persona = settings.get("user", ""), settings.get("persona", "")
    return request, Direction(chat.character, user, persona, note, kind == "impersonate")
