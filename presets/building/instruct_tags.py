"""Replaces KoboldCpp's {{[INPUT]}} placeholders with the model's own turn markers."""

import re
from collections.abc import Sequence
from itertools import pairwise

from tapster.native.chat import Message, Role
from tapster.native.request import Piece
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.probing import shared_start
from tapster.presets.families.renderer import placeholder
from tapster.presets.families.sandbox import TemplateFailed
from tapster.presets.settings.values import RequestSettings

_PLACEHOLDER = re.compile(r"\{\{\[(INPUT|OUTPUT|SYSTEM)(_END)?\]\}\}")
_ROLES: dict[str, Role] = {"SYSTEM": "system", "INPUT": "user", "OUTPUT": "assistant"}


def has_placeholders(prompt: Sequence[Piece], settings: RequestSettings) -> bool:
    texts = (*prompt, settings.memory, *settings.stop)
    return any(isinstance(text, str) and _PLACEHOLDER.search(text) for text in texts)


def expand_placeholders(
    prompt: Sequence[Piece], settings: RequestSettings, template: ChatTemplate
) -> tuple[tuple[Piece, ...], RequestSettings]:
    markers = _Markers(template)
    memory = markers.expand(settings.memory)
    expanded = tuple(
        markers.expand(piece, is_last=index == len(prompt) - 1) if isinstance(piece, str) else piece
        for index, piece in enumerate(prompt)
    )
    stops = (_PLACEHOLDER.sub(markers.alone, stop) for stop in settings.stop)
    return expanded, settings.overlaid({"memory": memory, "stop": tuple(filter(None, stops))})


def _end_of(template: ChatTemplate, chat: list[Message]) -> str:
    return template.render(chat, {}, ending="closed").partition(chat[-1].content)[2]


class _Markers:
    """Expands a prompt's parts in their order."""

    def __init__(self, template: ChatTemplate) -> None:
        roles = (*_ROLES.values(), _ROLES["INPUT"])
        chat = [Message(role=role, content=placeholder()) for role in roles]
        pattern = "|".join(message.content for message in chat)
        top, *between, to_reply = re.split(pattern, template.render(chat, {}))
        if len(between) != len(chat) - 1:
            raise TemplateFailed("it leaves a message out")
        self._between = dict(zip(pairwise(roles), between, strict=True))
        # A turn's end is what the template writes when that turn is the last.
        user_end, assistant_end = (
            shared_start(_end_of(template, chat[: at + 1]), between[at]) for at in (1, 2)
        )
        if not assistant_end and between[2].startswith(user_end):
            assistant_end = user_end
        self._starts: dict[Role, str] = {
            "system": top.removeprefix(template.bos),
            "assistant": between[1].removeprefix(user_end),
            "user": between[2].removeprefix(assistant_end),
        }
        has_own_turn = between[0].endswith(self._starts["user"])
        self._ends: dict[Role, str] = {
            "system": between[0].removesuffix(self._starts["user"]) if has_own_turn else user_end,
            "user": user_end,
            "assistant": assistant_end,
        }
        self._reply_start = to_reply.removeprefix(self._ends["user"])
        self._open_role: Role | None = None
        self._is_at_top = True

    def alone(self, found: re.Match[str]) -> str:
        return (self._ends if found[2] else self._starts)[_ROLES[found[1]]]

    def expand(self, text: str, *, is_last: bool = False) -> str:
        parts, at = [], 0
        for found in _PLACEHOLDER.finditer(text):
            self._pass(text[at : found.start()])
            ends_prompt = is_last and found.end() == len(text)
            parts += [text[at : found.start()], self._marker(found, ends_prompt=ends_prompt)]
            at = found.end()
        self._pass(text[at:])
        return "".join([*parts, text[at:]])

    def _pass(self, text: str) -> None:
        if text.strip() and self._is_at_top:
            self._open_role, self._is_at_top = "system", False

    def _marker(self, found: re.Match[str], *, ends_prompt: bool) -> str:
        before, role = self._open_role, _ROLES[found[1]]
        self._open_role, self._is_at_top = None if found[2] else role, False
        if found[2]:
            return self._ends[role]
        # Many frontends send no _END forms, so a turn's start also ends the one before.
        end = self._ends[before] if before else ""
        if ends_prompt and role == "assistant":
            return end + self._reply_start
        if before and (before, role) in self._between:
            return self._between[before, role]
        return end + self._starts[role]
