"""Turns a stored chat into the request for its next reply."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from tapster.native.chat import Message
from tapster.native.errors import RequestError
from tapster.native.pictures import MOST_PICTURES, Picture, read_picture
from tapster.native.request import Sampling
from tapster.presets.building.page_text import story_memory
from tapster.presets.request import Request
from tapster.presets.settings.values import RequestSettings
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.records import Line

# reply: a new message. swipe and regenerate: one more version of the last.
Action = Literal["reply", "swipe", "regenerate", "continue", "impersonate"]

# Each holds only where the chat, the character's preset and the model's defaults say nothing.
_DEFAULTS = RequestSettings(sampling=Sampling(temperature=0.8, min_p=0.05), max_tokens=512)
_STORY_TOKENS = 200
# More than any prose has to a token, so that the context is always filled.
_CHARACTERS_PER_TOKEN = 5
# The oldest message that is read changes only this often, since the cut is counted from it.
_STRIDE = 32


@dataclass(frozen=True)
class Turn:
    action: Action
    # The id of who speaks.
    character: str = ""
    # What the user has typed: the start of an impersonation, or a message that is not sent yet.
    draft: str = ""


def recent_lines(newest_first: Iterable[Line], context: int) -> list[Line]:
    """More than can fit, without reading a long chat whole. The prompt's builder does the cut."""
    lines: list[Line] = []
    room, pictures = _CHARACTERS_PER_TOKEN * context, 0
    for line in newest_first:
        if not line.is_hidden:
            pictures += len(line.picture_ids)
            lines.append(line if pictures <= MOST_PICTURES else replace(line, picture_ids=()))
            room -= len(line.swipe.text) + 16
        if room < 0 and line.position % _STRIDE == 0:
            break
    return lines[::-1]


def joint(line: Line) -> str:
    """What comes before a story's passage. The user's starts a paragraph, or ends a sentence."""
    text = line.swipe.text
    if line.role != "user" or not text:
        return ""
    return " " * text[0].isalpha() if text[0].islower() or text[0] in ",;.!?" else "\n\n"


def story_text(lines: Iterable[Line]) -> str:
    parts: list[str] = []
    for line in lines:
        text = line.swipe.text
        if parts and text and line.role == "user":
            parts[-1] = parts[-1].rstrip() + joint(line)
        parts.append(text)
    return "".join(parts)


def build(cast: Cast, lines: list[Line], turn: Turn) -> Request:
    """A swipe's request is that of the reply before it, so the cache has all of it."""
    chat = cast.chat
    speaker = cast.speaker(turn.character)
    setup = cast.setup(speaker)
    if turn.action == "impersonate":
        setup = replace(setup, impersonates=True, draft=turn.draft)
    request = Request(model=chat.model, setup=setup, owner=chat.cache_owner)
    if not chat.is_story:
        settings = _DEFAULTS.overlaid({"stop": ("\n{{user}}:",) if setup.character else ()})
        pictures = [tuple(map(read_picture, line.pictures)) for line in lines]
        return replace(
            request,
            messages=_messages(
                lines, [cast.label_of(line, speaker) for line in lines], pictures, turn.action
            ),
            pictures=tuple(chain.from_iterable(pictures)),
            settings=settings,
        )
    text = story_text(lines)
    memory = story_memory(cast.library, setup, chat.system, text)
    if not (text or memory):
        raise RequestError("Write the story's first words, and the model will go on from them.")
    changes = {"max_tokens": _STORY_TOKENS, "memory": memory, "cut_overflow": True}
    return replace(request, prompt=(text,), settings=_DEFAULTS.overlaid(changes))


def _messages(
    lines: list[Line], names: list[str], pictures: list[tuple[Picture, ...]], action: Action
) -> tuple[Message, ...]:
    messages = [
        Message(
            role=line.role,
            content="".join(picture.mark for picture in shown) + line.swipe.text,
            name=name,
            reasoning=line.swipe.reasoning,
        )
        for line, name, shown in zip(lines, names, pictures, strict=True)
    ]
    if not messages:
        return (Message(role="system", content=""),)
    if messages[-1].role == "assistant" and action not in ("continue", "impersonate"):
        # A last message of the character's would be continued.
        messages.append(Message(role="assistant", content=""))
    return tuple(messages)
