"""Frames the engine's probe as a chat, since many models answer plain text badly."""

from contextlib import suppress

from tapster.native.chat import Message
from tapster.native.errors import RequestError
from tapster.native.fidelity.cases import Turns
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.renderer import placeholder
from tapster.presets.families.switches import switches_for
from tapster.presets.settings.values import RequestSettings


def probe_turns(template: ChatTemplate) -> Turns:
    """It runs the template, so it is called off the event loop."""
    mark = placeholder()
    asked = Message(role="user", content=mark)
    replies = (Message(role="assistant", content=text) for text in ("I have read it.", mark))
    messages = [message for reply in replies for message in (asked, reply)]
    # A template that cannot lay this out leaves plain text, which is as good for a base model.
    with suppress(RequestError, ValueError):
        if template.is_known:
            switches = switches_for(RequestSettings(reasoning=False), template)
            opening, between, closing, _ = template.render(messages, switches.variables).split(mark)
            return Turns(opening, between, closing)
    return Turns()
