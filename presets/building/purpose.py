"""Tells a character's reply from the other things that a frontend has a model write.

SillyTavern names none of them in its requests, so this goes by the wording that it comes with.
"""

import re

from tapster.presets.building.recognition import last_speaker
from tapster.presets.building.scene import Purpose, Scene
from tapster.presets.request import Request

_TASK = re.compile(
    r"Ignore previous instructions(\. (Summarize|Classify)| and provide a)"
    r"|Pause (your|the) roleplay|In the next response I want you to provide only"
)
_NUDGE = re.compile(r"\[Continue (your last|the following) message")
_USERS_HEADER = re.compile(
    r"((?<=[>|])user(\|>|<\|[a-z_]+\|>)?|\[INST\]|### (Instruction|Input):|<\|USER_TOKEN\|>)\s*\Z",
    re.IGNORECASE,
)
# An instruction that ends a text prompt, with the turn markers after it.
_TAIL = 1200


def purpose_of(request: Request, scene: Scene, *, is_cast: bool) -> Purpose:
    """`is_cast` says that the prompt itself has named the character."""
    if scene.impersonation is not None:
        return "impersonation"
    return _of_chat(request) if request.messages else _of_text(request, scene, is_cast=is_cast)


def _of_chat(request: Request) -> Purpose:
    # Notes and a group's nudge may follow the instruction, and a raw summary's comes first.
    spoken = [place for place, message in enumerate(request.messages) if message.role != "system"]
    closing = request.messages[spoken[-1] + 1 :] if spoken else request.messages
    opening = [message for message in request.messages[:1] if message.role == "system"]
    if any(_TASK.search(message.content[:100]) for message in (*opening, *closing)):
        return "task"
    return "continuation" if any(_NUDGE.match(m.content) for m in closing) else "reply"


def _of_text(request: Request, scene: Scene, *, is_cast: bool) -> Purpose:
    tail, speaker = (
        str(request.prompt[-1])[-_TAIL:] if request.prompt else "",
        last_speaker(request),
    )
    if _TASK.search(tail):
        return "task"
    if not is_cast or speaker == scene.char:
        return "reply"
    # Its first stop string is the character's name only when somebody else is to write.
    stops_at_char = request.settings.stop[:1] == (f"\n{scene.char}:",)
    is_users = speaker == scene.user or _USERS_HEADER.search(tail)
    return "impersonation" if is_users or stops_at_char else "reply"
