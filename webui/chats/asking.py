"""Turns a stored chat into the request for its next reply."""

from collections.abc import Iterable
from typing import Literal

from tapster.native.chat import Message
from tapster.native.request import Sampling
from tapster.presets.files.schema import AuthorsNote
from tapster.presets.request import ChatSetup, Request
from tapster.presets.settings.values import RequestSettings
from tapster.webui.chats.records import Chat, Line

# reply: a new message. swipe and regenerate: another version of the last, added or in its place.
Action = Literal["reply", "swipe", "regenerate", "continue", "impersonate"]

# Each holds only where the character's preset and the model's defaults say nothing.
_DEFAULTS = RequestSettings(
    sampling=Sampling(temperature=0.8, min_p=0.05), max_tokens=512, stop=("\n{{user}}:",)
)
# More than any prose has to a token, so that the context is always filled.
_CHARACTERS_PER_TOKEN = 5
# The oldest message that is read changes only this often, since the cut is counted from it.
_STRIDE = 32


def recent_messages(newest_first: Iterable[Line], context: int) -> list[Message]:
    """More than can fit, without reading a long chat whole. The prompt's builder does the cut."""
    messages: list[Message] = []
    room = _CHARACTERS_PER_TOKEN * context
    for line in newest_first:
        if not line.is_hidden:
            messages.append(
                Message(
                    role=line.role,
                    content=line.swipe.text,
                    name=line.speaker,
                    reasoning=line.swipe.reasoning,
                )
            )
            room -= len(line.swipe.text) + 16
        if room < 0 and line.position % _STRIDE == 0:
            break
    return messages[::-1]


def build(
    chat: Chat,
    messages: list[Message],
    action: Action,
    settings: dict[str, str],
    *,
    is_warmup: bool = False,
) -> Request:
    if not messages:
        messages = [Message(role="system", content="")]
    elif messages[-1].role == "assistant" and action not in ("continue", "impersonate"):
        # A last message of the character's would be continued.
        messages = [*messages, Message(role="assistant", content="")]
    setup = ChatSetup(
        character=chat.character,
        user=settings.get("user", ""),
        persona=settings.get("persona", ""),
        note=AuthorsNote(text=chat.note, depth=chat.note_depth) if chat.note else None,
        impersonates=action == "impersonate",
    )
    return Request(
        messages=tuple(messages),
        model=chat.model,
        settings=_DEFAULTS,
        setup=setup,
        owner=chat.cache_owner,
        is_warmup=is_warmup,
    )
