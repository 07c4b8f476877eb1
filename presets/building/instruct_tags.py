"""Replaces KoboldCpp's {{[INPUT]}} placeholders with the model's own turn markers."""

import re
from collections.abc import Sequence

from tapster.native.chat import Message, Role
from tapster.native.request import Piece
from tapster.presets.families.chat_template import ChatTemplate, placeholder
from tapster.presets.settings.values import RequestSettings

_PLACEHOLDER = re.compile(r"\{\{\[(INPUT|OUTPUT|SYSTEM)(_END)?\]\}\}")
_ROLES: tuple[Role, ...] = ("system", "user", "assistant", "user")


def has_placeholders(prompt: Sequence[Piece], settings: RequestSettings) -> bool:
    texts = (*prompt, settings.memory, *settings.stop)
    return any(isinstance(text, str) and _PLACEHOLDER.search(text) for text in texts)


def expand_placeholders(
    prompt: Sequence[Piece], settings: RequestSettings, template: ChatTemplate
) -> tuple[tuple[Piece, ...], RequestSettings]:
    end, starts = _markers(template)

    def expand(text: str, *, at_top: bool) -> str:
        def marker(found: re.Match[str]) -> str:
            if found[2]:
                return end
            # Many frontends send no _END forms, so a turn's start also ends the one before.
            is_first = at_top and not text[: found.start()].strip()
            is_ended = text.endswith("_END]}}", 0, found.start())
            return ("" if is_first or is_ended else end) + starts[found[1]]

        return _PLACEHOLDER.sub(marker, text)

    expanded = tuple(
        expand(piece, at_top=not (index or settings.memory)) if isinstance(piece, str) else piece
        for index, piece in enumerate(prompt)
    )
    stops = (expand(stop, at_top=True) for stop in settings.stop)
    memory = expand(settings.memory, at_top=True)
    return expanded, settings.overlaid({"memory": memory, "stop": tuple(filter(None, stops))})


def _markers(template: ChatTemplate) -> tuple[str, dict[str, str]]:
    """What ends a turn, and what starts each kind."""
    messages = [Message(role=role, content=placeholder()) for role in _ROLES]
    pattern = "|".join(message.content for message in messages)
    top, _, to_output, to_input, _ = re.split(pattern, template.render(messages, {}))
    # A turn's end is the first line that both share; formats without one have no end marker.
    line = to_output[: to_output.find("\n") + 1]
    end = line if to_input.startswith(line) else ""
    starts = {"INPUT": to_input[len(end) :], "OUTPUT": to_output[len(end) :]}
    return end, {**starts, "SYSTEM": top.removeprefix(template.bos)}
