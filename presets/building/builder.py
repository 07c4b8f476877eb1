"""Turns a caller's request into the engine's, by applying its preset and the model's template."""

import asyncio
import re
from dataclasses import dataclass, field, replace

from tapster.native.backend import TokenCounter
from tapster.native.request import EngineRequest, Piece, request_splice_ban
from tapster.native.warn_once import warn_once
from tapster.presets.building.character import add_character
from tapster.presets.building.edition import edition_of
from tapster.presets.building.fitting import Cuts, MessageCuts, SceneCuts, fit_chat, step_characters
from tapster.presets.building.instruct_tags import expand_placeholders, has_placeholders
from tapster.presets.building.layering import settings_in_force
from tapster.presets.building.layout import BoundTemplate, Layout
from tapster.presets.building.macros import expand
from tapster.presets.building.prompts import Prompt, chat_prompt, settled, uses_tools
from tapster.presets.building.reasoning import after_prefix, ends_in_reasoning, thinking_for
from tapster.presets.building.recognition import last_speaker
from tapster.presets.building.scene import Scene
from tapster.presets.building.selection import Selection
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.switches import Switches, switches_for
from tapster.presets.files.library import Preset
from tapster.presets.files.lorebooks import LoreEntry
from tapster.presets.files.schema import Format, ReplyRules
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
    # Why that preset was chosen, or none.
    reason: str = ""
    # The chat's variables, once the prompt's macros have run.
    variables: dict[str, str] = field(default_factory=dict)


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
        cut_tokens, lore, system_texts = 0, list[LoreEntry](), None
        if request.messages:
            cuts, switches, lore = await self._lay_out(request, settings, selection)
            if request.may_be_cut:
                rendered, cut_tokens = await fit_chat(cuts, settings, self.counter)
            else:
                rendered = await asyncio.to_thread(cuts.render, 0)
            system_texts = rendered.system_texts
            prompt = await asyncio.to_thread(
                chat_prompt, request, settings, switches, rendered, self.template, self.counter.info
            )
        else:
            prompt = await self._text_prompt(request, settings)
        if preset and preset.format and request.messages:
            prompt = _with_reasoning_markers(prompt, preset.format)
        pieces, prefix = _with_prefix(prompt, prefix)
        thinking = after_prefix(prompt.thinking, prefix)
        setup = request.setup
        edition = await asyncio.to_thread(edition_of, setup, preset) if setup else None
        engine_request = EngineRequest(
            **prompt.settings.for_engine(),
            prompt=pieces,
            pictures=request.pictures,
            chat=prompt.chat,
            constraint=prompt.constraint,
            thinking=thinking,
            score_prompt=request.echo and request.settings.logprobs is not None,
            given=request.given,
            system_texts=system_texts,
            edition=edition,
            owner=request.owner,
            may_be_stored=request.may_be_stored,
        )
        reply_format = replace(prompt.reply_format, rules=rules)
        if rules.show_prefix:
            reply_format = replace(reply_format, opening=prefix)
        elif reply_format.thinking:
            reply_format = replace(reply_format, thinking=thinking)
        return PreparedRequest(
            engine_request,
            reply_format,
            selection.label,
            cut_tokens,
            tuple(lore),
            selection.reason,
            selection.scene.variables,
        )

    async def whole_prompt(self, request: Request, selection: Selection) -> str:
        """A chat as the model would read it, with nothing cut."""
        settings = settings_in_force(request, self.model_defaults, selection)
        cuts, switches, _ = await self._lay_out(request, settings, selection)
        rendered = await asyncio.to_thread(cuts.render, 0)
        text, _ = await asyncio.to_thread(settled, request, switches, rendered, self.template)
        return text

    async def _text_prompt(self, request: Request, settings: RequestSettings) -> Prompt:
        pieces, context = request.prompt, self.counter.info.context
        if settings.expand_placeholders and has_placeholders(pieces, settings):
            pieces, settings = await asyncio.to_thread(
                expand_placeholders, pieces, settings, self.template
            )
        if not request.may_be_cut:
            settings = settings.overlaid({"cut_overflow": False})
        elif (settings.context_limit or 0) > context and not settings.cut_overflow:
            settings = settings.overlaid({"cut_overflow": True})
        switches, thinking = switches_for(settings, None), None
        if switches.thinks or not request.constraint:
            is_open = ends_in_reasoning(str(pieces[-1]) if pieces else "", self.template)
            thinking = thinking_for(self.template.family, switches, is_open=is_open)
        return Prompt(settings, request.constraint, thinking, pieces)

    async def _message_cuts(
        self, request: Request, settings: RequestSettings, template: BoundTemplate
    ) -> Cuts:
        """Where the cache cannot splice, each cut costs the whole context, so cuts are rare."""
        info, messages = self.counter.info, request.messages
        mode, room = (
            info.cache_mode and (settings.cache_mode or info.cache_mode),
            settings.prompt_room(info.context),
        )
        cuts = MessageCuts(messages, template)
        if not mode or mode == "off" or cuts.characters(0) <= room // 2:
            return cuts
        if request_splice_ban(settings, mode) or not await self.counter.splices_cuts(mode):
            history = [message for message in messages if message.role != "system"]
            return MessageCuts(
                messages, template, await step_characters(history, room, self.counter)
            )
        return cuts

    async def _lay_out(
        self, request: Request, settings: RequestSettings, selection: Selection
    ) -> tuple[Cuts, Switches, list[LoreEntry]]:
        """The chat in each of the lengths that it may be cut to, and the lore that fired."""
        scene, preset, use = selection.scene, selection.preset, request.tool_use
        if preset and preset.turn_format and uses_tools(request):
            warn_once("Chats with tools use the model's template, and not the preset's format.")
            preset = replace(preset, format=None)
        if request.constraint and not use.callable_tools and settings.reasoning is None:
            settings = settings.overlaid({"reasoning": False})
        own_template = None if preset and preset.turn_format else self.template
        switches = (
            await asyncio.to_thread(switches_for, settings, own_template)
            if settings.reasoning_effort
            else switches_for(settings, own_template)
        )
        tools = use.tools if use.callable_tools else ()
        template = BoundTemplate(self.template, switches.variables, tools, request.ending)
        if preset is None or not _changes_the_chat(selection, preset):
            return await self._message_cuts(request, settings, template), switches, []
        if request.ending != "reply":
            warn_once("A chat that asks for no new reply gets none of its preset's text.")
            return MessageCuts(request.messages, template), switches, []
        card = preset.card if selection.uses_card else None
        room = settings.prompt_room(self.counter.info.context)
        lore = await add_character(scene, preset, card, room, self.counter)
        step = await step_characters(scene.history, room, self.counter)
        cuts = await asyncio.to_thread(SceneCuts, Layout(scene, preset, template), step)
        return cuts, switches, lore


def _changes_the_chat(selection: Selection, preset: Preset) -> bool:
    character, scene = preset.character, selection.scene
    adds = (preset.lore, character.note.text, character.persona, character.post_history)
    is_from_page = not scene.wants_greeting
    rebuilds = preset.format or character.silent_message or scene.is_simple_proxy or is_from_page
    return bool(rebuilds or (selection.uses_card and preset.card) or any(adds))


def _reply_prefix(request: Request, selection: Selection) -> str:
    scene, preset = selection.scene, selection.preset
    if preset and scene.purpose == "reply" and _starts_a_turn(request, scene, preset):
        return expand(preset.character.reply_prefix, scene.names, dict(scene.variables))
    return ""


def _starts_a_turn(request: Request, scene: Scene, preset: Preset) -> bool:
    if not request.messages:
        return bool(request.prompt and _TURN_START.search(str(request.prompt[-1])[-2:]))
    last = (scene.history or request.messages)[-1]
    is_label = bool(last_speaker(request)) or not last.content
    return last.role != "assistant" or is_label or bool(preset.character.silent_message)


def _with_reasoning_markers(prompt: Prompt, form: Format) -> Prompt:
    """A reasoning template's markers count beside those that the model is known for."""
    known, start, end = prompt.thinking, form.reasoning_open, form.reasoning_close
    if not (known and start and end) or start in known.opens:
        return prompt
    ends_open = bool(prompt.pieces) and str(prompt.pieces[-1]).rstrip().endswith(start)
    changes = {"opens": (*known.opens, start), "closes": (*known.closes, end), "closing": end}
    thinking = known.model_copy(update=changes | {"is_open": known.is_open or ends_open})
    reply_format = replace(prompt.reply_format, thinking=prompt.reply_format.thinking and thinking)
    return replace(prompt, thinking=thinking, reply_format=reply_format)


def _with_prefix(prompt: Prompt, prefix: str) -> tuple[tuple[Piece, ...], str]:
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
