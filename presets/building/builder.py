"""Turns a caller's request into the engine's, by applying its preset and the model's template."""

import asyncio
import re
from dataclasses import dataclass, field, replace

from tapster.native.backend import TokenCounter
from tapster.native.chat import RemoteChat
from tapster.native.errors import RequestError
from tapster.native.request import Constraint, EngineRequest, Piece
from tapster.native.warn_once import warn_once
from tapster.presets.building.character import add_character
from tapster.presets.building.fitting import Cuts, MessageCuts, SceneCuts, fit_chat, step_characters
from tapster.presets.building.instruct_tags import expand_placeholders, has_placeholders
from tapster.presets.building.layering import settings_in_force
from tapster.presets.building.layout import BoundTemplate, Layout, RenderedPrompt
from tapster.presets.building.macros import expand
from tapster.presets.building.recognition import last_speaker
from tapster.presets.building.scene import Scene
from tapster.presets.building.selection import Selection
from tapster.presets.families.chat_template import ChatTemplate, continues
from tapster.presets.families.tools.grammar import tool_constraint
from tapster.presets.files.library import Preset
from tapster.presets.files.lorebooks import LoreEntry
from tapster.presets.files.schema import ReplyRules
from tapster.presets.replies.filters import opens_reasoning
from tapster.presets.replies.reader import ReplyFormat
from tapster.presets.request import Request
from tapster.presets.settings.forms import Json
from tapster.presets.settings.values import RequestSettings

# A label, a turn marker or a new line. Anything else is a reply that is being continued.
_TURN_START = re.compile(r"[:>\]\n] ?\Z")


@dataclass(frozen=True)
class PreparedRequest:
    request: EngineRequest
    reply_format: ReplyFormat
    preset: str | None
    cut_tokens: int
    lore: tuple[LoreEntry, ...]


@dataclass(frozen=True)
class _Prompt:
    """What the model is given to read, and what follows from that."""

    settings: RequestSettings
    constraint: Constraint | None
    pieces: tuple[Piece, ...] = ()
    chat: RemoteChat | None = None
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)


@dataclass(frozen=True)
class PromptBuilder:
    template: ChatTemplate
    counter: TokenCounter
    # By the names in `RequestSettings`.
    model_defaults: Json = field(default_factory=dict)

    async def prepare(self, request: Request, selection: Selection) -> PreparedRequest:
        settings = settings_in_force(request, self.model_defaults, selection)
        # A program that constrains the reply wants nothing added to it or cut from it.
        is_free = not (request.constraint or request.tool_use.callable_tools)
        preset = selection.preset
        rules = preset.character.rules if preset and is_free else ReplyRules()
        prefix = _reply_prefix(request, selection) if is_free else ""
        cut_tokens, lore = 0, list[LoreEntry]()
        if request.messages:
            cuts, lore = await self._lay_out(request, settings, selection)
            rendered, cut_tokens = await fit_chat(cuts, settings, self.counter)
            prompt = self._chat_prompt(request, settings, rendered)
        else:
            prompt = await self._text_prompt(request, settings)
        pieces, prefix = _with_prefix(prompt, prefix)
        engine_request = EngineRequest(
            **prompt.settings.for_engine(),
            prompt=pieces,
            chat=prompt.chat,
            constraint=prompt.constraint,
            score_prompt=request.echo and request.settings.logprobs is not None,
            given=request.given,
            owner=request.owner,
            is_warmup=request.is_warmup,
        )
        opening = prefix if rules.show_prefix else ""
        reply_format = replace(prompt.reply_format, opening=opening, rules=rules)
        label = preset.label if preset else None
        return PreparedRequest(engine_request, reply_format, label, cut_tokens, tuple(lore))

    async def _text_prompt(self, request: Request, settings: RequestSettings) -> _Prompt:
        pieces = request.prompt
        if settings.expand_placeholders and has_placeholders(pieces, settings):
            pieces, settings = await asyncio.to_thread(
                expand_placeholders, pieces, settings, self.template
            )
        return _Prompt(settings, request.constraint, pieces)

    async def _lay_out(
        self, request: Request, settings: RequestSettings, selection: Selection
    ) -> tuple[Cuts, list[LoreEntry]]:
        """The chat in each of the lengths that it may be cut to, and the lore that fired."""
        scene, preset, use = selection.scene, selection.preset, request.tool_use
        tools = use.tools if use.callable_tools else ()
        template = BoundTemplate(self.template, _template_variables(settings), tools)
        if preset and preset.format and _uses_tools(request):
            warn_once("Chats with tools use the model's template, and not the preset's format.")
            preset = replace(preset, format=None)
        if preset is None or not _changes_the_chat(selection, preset):
            return MessageCuts(request.messages, template), []
        card = preset.card if selection.uses_card else None
        room = settings.prompt_room(self.counter.info.context)
        lore = await add_character(scene, preset, card, room, self.counter)
        step = await step_characters(scene.history, room, self.counter)
        return SceneCuts(Layout(scene, preset, template), step), lore

    def _chat_prompt(
        self, request: Request, settings: RequestSettings, rendered: RenderedPrompt
    ) -> _Prompt:
        form = ReplyFormat(
            splits_reasoning=settings.reasoning_apart, keeps_reasoning=settings.reasoning
        )
        use, constraint, last = request.tool_use, request.constraint, request.messages[-1]
        needs_their_template = _uses_tools(request) or not self.template.is_known
        if self.counter.info.takes_messages and needs_their_template and rendered.messages:
            variables = _template_variables(settings)
            chat = RemoteChat(
                messages=rendered.messages, tool_use=use, template_variables=variables
            )
            return _Prompt(settings, constraint, chat=chat, reply_format=form)

        text, tools = rendered.text, tuple(use.callable_tools)
        is_open = continues(last) and opens_reasoning(last.content)
        # Some templates open the block themselves.
        is_open = is_open or text.rstrip().endswith("<think>")
        if is_open and not (settings.reasoning and (tools or not constraint)):
            text, is_open = text + "\n</think>\n\n", False
        stops = self.template.stops if rendered.messages else ()
        if use.tools:
            if continues(last) and tools:
                raise RequestError(
                    "a last assistant message cannot be continued with tools", "messages"
                )
            calls = self.template.call_format
            may_think = is_open or (settings.reasoning and "<think>" in self.template.source)
            constraint = tool_constraint(
                use, constraint, calls, stops, may_think=may_think, is_open=is_open
            )
            if tools:
                form = replace(
                    form, call_format=calls, tools=tools, text_is_free=not request.constraint
                )
        if stops:
            settings = settings.overlaid({"stop": (*settings.stop, *stops)})
        form = replace(form, starts_in_reasoning=is_open)
        return _Prompt(settings, constraint, (text,), reply_format=form)


def _template_variables(settings: RequestSettings) -> Json:
    if settings.reasoning:
        return settings.template_variables
    return {"enable_thinking": False, **settings.template_variables}


def _uses_tools(request: Request) -> bool:
    return bool(request.tool_use.tools) or not all(message.is_plain for message in request.messages)


def _changes_the_chat(selection: Selection, preset: Preset) -> bool:
    character, scene = preset.character, selection.scene
    adds = (preset.lore, character.note.text, character.persona, character.post_history)
    is_from_page = not scene.wants_greeting
    rebuilds = preset.format or character.silent_message or scene.is_simple_proxy or is_from_page
    return bool(rebuilds or (selection.uses_card and preset.card) or any(adds))


def _reply_prefix(request: Request, selection: Selection) -> str:
    scene, preset = selection.scene, selection.preset
    if preset and scene.impersonation is None and _starts_a_turn(request, scene, preset):
        return expand(preset.character.reply_prefix, scene.names)
    return ""


def _starts_a_turn(request: Request, scene: Scene, preset: Preset) -> bool:
    if not request.messages:
        return bool(request.prompt and _TURN_START.search(str(request.prompt[-1])[-2:]))
    last = (scene.history or request.messages)[-1]
    is_label = bool(last_speaker(request)) or not last.content
    return last.role != "assistant" or is_label or bool(preset.character.silent_message)


def _with_prefix(prompt: _Prompt, prefix: str) -> tuple[tuple[Piece, ...], str]:
    """The prompt's pieces, and the prefix as it was added to them."""
    if not prefix:
        return prompt.pieces, ""
    if prompt.chat:
        warn_once("reply_prefix has no effect on a backend that lays chats out itself.")
        return prompt.pieces, ""
    *earlier, last = prompt.pieces
    if str(last).endswith(":") and not prefix[0].isspace():
        prefix = f" {prefix}"
    return (*earlier, f"{last}{prefix}"), prefix
