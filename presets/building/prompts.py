"""What follows from a chat's prompt: how the reply reasons, and what it is held to."""

from dataclasses import dataclass, field, replace

from tapster.native.backend import ModelInfo
from tapster.native.chat import RemoteChat
from tapster.native.errors import RequestError
from tapster.native.request import Constraint, Piece, Thinking
from tapster.presets.building.layout import RenderedPrompt
from tapster.presets.building.reasoning import switched, thinking_for
from tapster.presets.families.chat_template import ChatTemplate, continues
from tapster.presets.families.switches import Switches
from tapster.presets.families.tools.formats import CallFormat
from tapster.presets.families.tools.grammar import tool_constraint
from tapster.presets.replies.reader import ReplyFormat
from tapster.presets.request import Request
from tapster.presets.settings.values import RequestSettings


@dataclass(frozen=True)
class Prompt:
    """What the model is given to read, and what follows from that."""

    settings: RequestSettings
    constraint: Constraint | None
    thinking: Thinking | None
    pieces: tuple[Piece, ...] = ()
    chat: RemoteChat | None = None
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)


def uses_tools(request: Request) -> bool:
    return bool(request.tool_use.tools) or not all(message.is_plain for message in request.messages)


def settled(
    request: Request, switches: Switches, rendered: RenderedPrompt, template: ChatTemplate
) -> tuple[str, bool]:
    """The prompt with reasoning switched as was asked, and whether it ends inside that."""
    text, last, family = rendered.text, request.messages[-1], template.family
    is_continued = continues(last) and request.ending != "closed"
    is_open = family.ends_open(text) or (is_continued and template.written(last).is_open)
    is_begun = is_continued and bool(last.content or last.reasoning or last.name)
    is_new = request.ending == "reply" and not is_begun and template.ends_with_header(text)
    has_tools = bool(request.tool_use.callable_tools)
    return switched(
        text, family, switches.thinks, is_open=is_open, is_new=is_new, has_tools=has_tools
    )


def chat_prompt(
    request: Request,
    settings: RequestSettings,
    switches: Switches,
    rendered: RenderedPrompt,
    template: ChatTemplate,
    info: ModelInfo,
) -> Prompt:
    use, constraint = request.tool_use, request.constraint
    # Only our own engine can start a constraint after the reasoning.
    is_more_than_text = uses_tools(request) or request.pictures
    needs_theirs = is_more_than_text or not template.is_known or (constraint and switches.thinks)
    is_theirs = bool(info.takes_messages and needs_theirs and rendered.messages)
    text, is_open = ("", False) if is_theirs else settled(request, switches, rendered, template)
    calls = _call_format(request, template) if use.tools and not is_theirs else None
    trigger = calls.trigger if calls and use.callable_tools else None
    thinking = thinking_for(template.family, switches, is_open=is_open, call_trigger=trigger)
    # A caller's constraint, once reasoning is off, holds from the first token.
    is_plain = constraint and not use.callable_tools and not switches.thinks
    changes = {"is_shielded": True, "is_expected": thinking.is_expected and not is_plain}
    thinking = thinking.model_copy(update=changes)
    form = ReplyFormat(
        thinking=thinking if settings.reasoning_apart else None,
        keeps_reasoning=settings.reasoning is not False,
    )
    if is_theirs:
        if request.ending != "reply":
            raise RequestError(
                "works only where Tapster knows the template", "add_generation_prompt"
            )
        chat = RemoteChat(
            messages=rendered.messages, tool_use=use, template_variables=switches.variables
        )
        return Prompt(settings, constraint, thinking, chat=chat, reply_format=form)

    stops = template.stops if rendered.messages else ()
    if calls:
        starts = thinking.opens if thinking.is_expected or is_open else ()
        constraint = (
            tool_constraint(use, constraint, calls, stops, starts) if calls.first else constraint
        )
        if use.callable_tools:
            tools, is_free = tuple(use.callable_tools), not request.constraint
            # The markers would hide the calls, so reasoning stays apart.
            form = replace(
                form, thinking=thinking, call_format=calls, tools=tools, text_is_free=is_free
            )
    if stops:
        settings = settings.overlaid({"stop": (*settings.stop, *stops)})
    return Prompt(settings, constraint, thinking, (text,), reply_format=form)


def _call_format(request: Request, template: ChatTemplate) -> CallFormat:
    form, last = template.call_format, request.messages[-1]
    if not (continues(last) and (template.written(last).answer or last.name)):
        return form
    # The reply has begun with text, so a call can only follow that.
    if not form.later and request.tool_use.tool_choice == "required":
        raise RequestError(
            "this model cannot call a tool after the text that it continues", "tools"
        )
    return form.model_copy(update={"text_start": "", "opening": ()})
