"""Tells a character's reply from the other things that a frontend has a model write.

SillyTavern names none of them in its requests, so this goes by the wording that it comes with.
"""

import re

from tapster.presets.building.recognition import instructions, last_speaker
from tapster.presets.building.scene import NEXT_REPLY, Purpose, Scene
from tapster.presets.request import Request

# Users type the first words of these too, and mean the character to answer.
_TASK = re.compile(
    r"(Ignore previous instructions|Pause your roleplay)(\. (Summarize|Classify)| and provide a)"
    r"|In the next response I want you to provide only"
)
_NUDGE = re.compile(r"\[Continue (your last|the following) message")
_USERS_HEADER = re.compile(
    r"((?<=[>|])user(\|>|<\|[a-z_]+\|>)?|\[INST\]|### (Instruction|Input):|<\|USER_TOKEN\|>)\s*\Z",
    re.IGNORECASE,
)
_TURN_START = re.compile(r"([:>\]\n]|assistant) ?\Z")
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
    last = request.messages[-1]
    is_begun = last.role == "assistant" and last.content and not last_speaker(request)
    is_nudged = any(_NUDGE.match(message.content) for message in closing)
    return "continuation" if is_nudged or (is_begun and _is_taverns(request)) else "reply"


def _is_taverns(request: Request) -> bool:
    """Another program may begin a new reply itself, and still mean the character's length."""
    return bool(NEXT_REPLY.search(instructions(request)))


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
    if is_users or stops_at_char:
        return "impersonation"
    return "continuation" if _is_taverns(request) and not _TURN_START.search(tail) else "reply"
