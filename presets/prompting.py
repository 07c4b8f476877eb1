"""Applies a request's preset, and gives it the plain prompt that a backend takes."""

import asyncio
import re
from dataclasses import dataclass, field, replace
from typing import Any

from tapster.native.backend import Backend
from tapster.native.errors import RequestError
from tapster.native.request import Request
from tapster.native.warn_once import warn_once
from tapster.presets import reply_rules, selection
from tapster.presets.building.fitting import fit_messages, fit_scene
from tapster.presets.building.layout import Laid, Layout
from tapster.presets.building.macros import expand
from tapster.presets.building.scene import Scene
from tapster.presets.building.staging import stage
from tapster.presets.casting import Casting
from tapster.presets.chat_template import ChatTemplate, continues
from tapster.presets.fields.aliases import with_settings
from tapster.presets.files.library import Preset
from tapster.presets.files.lorebooks import LoreEntry
from tapster.presets.files.schema import Rules
from tapster.presets.instruct_tags import expand_placeholders, has_placeholders
from tapster.presets.tools.formats import CallFormat
from tapster.presets.tools.grammar import callable_tools, tool_constraint

# A label, a turn marker or a new line. Anything else is a reply that is being continued.
_TURN_START = re.compile(r"[:>\]\n] ?\Z")


@dataclass(frozen=True)
class Prepared:
    request: Request
    preset: str | None = None
    cut_tokens: int = 0
    lore: tuple[LoreEntry, ...] = ()
    # Ends the prompt and is shown as the reply's start.
    opening: str = ""
    rules: Rules = field(default_factory=Rules)
    splits_reasoning: bool = False
    # Whether the prompt ends inside a <think> block.
    is_reasoning: bool = False
    # Set if the reply's text may hold calls.
    call_format: CallFormat | None = None
    text_is_free: bool = True


@dataclass(frozen=True)
class Prompter:
    template: ChatTemplate
    backend: Backend
    # The model's own, by the names in `Request`. They fill the gaps that a preset leaves.
    defaults: dict[str, Any] = field(default_factory=dict)

    async def prepare(self, request: Request, casting: Casting) -> Prepared:
        scene, preset = casting.scene, casting.preset
        request = self._with_defaults(request)
        if preset:
            request = _with_preset(request, preset, scene)
        # A program that constrains the reply wants nothing added to it or cut from it.
        is_free = not (request.constraint or callable_tools(request))
        prefix = ""
        if (
            preset
            and is_free
            and scene.impersonation is None
            and _starts_a_turn(request, scene, preset)
        ):
            prefix = expand(preset.character.reply_prefix, scene.names)
        if request.messages:
            prepared = await self._prepare_chat(request, casting)
        elif request.expand_placeholders and has_placeholders(request):
            prepared = Prepared(
                await asyncio.to_thread(expand_placeholders, request, self.template)
            )
        else:
            prepared = Prepared(request)
        request, prefix = _with_prefix(prepared.request, prefix)
        rules = preset.character.rules if preset and is_free else Rules()
        return replace(
            prepared,
            request=request,
            preset=preset.label if preset else None,
            opening=prefix if rules.show_prefix else "",
            rules=rules,
        )

    def _with_defaults(self, request: Request) -> Request:
        if not self.defaults:
            return request
        values = {name: value for name, value in self.defaults.items() if name not in request.given}
        variables = self.defaults.get("template_variables", {}) | request.template_variables
        return with_settings(request, values | {"template_variables": variables}, {})

    async def _prepare_chat(self, request: Request, casting: Casting) -> Prepared:
        if not request.reasoning:
            variables = {"enable_thinking": False, **request.template_variables}
            request = request.model_copy(update={"template_variables": variables})
        uses_tools = bool(request.tools) or not all(
            message.is_plain for message in request.messages
        )
        laid, cut_tokens, lore = await self._lay_out(request, casting, uses_tools=uses_tools)
        prepared = Prepared(
            request, cut_tokens=cut_tokens, lore=lore, splits_reasoning=request.reasoning_apart
        )
        goes_whole = self.backend.info.takes_messages and (uses_tools or not self.template.is_known)
        if goes_whole and laid.messages:
            return replace(prepared, request=request.model_copy(update={"messages": laid.messages}))

        prompt, last = laid.prompt, request.messages[-1]
        is_open = continues(last) and reply_rules.opens_reasoning(last.content)
        # Some templates open the block themselves.
        is_open = is_open or prompt.rstrip().endswith("<think>")
        has_calls = bool(callable_tools(request))
        if is_open and not (request.reasoning and (has_calls or not request.constraint)):
            prompt, is_open = prompt + "\n</think>\n\n", False
        stops = self.template.stops if laid.messages else ()
        changes: dict[str, Any] = {
            "prompt": (prompt,),
            "messages": (),
            "stop": (*request.stop, *stops),
        }
        if request.tools:
            form = self.template.call_format
            if continues(last) and has_calls:
                raise RequestError(
                    "a last assistant message cannot be continued with tools", "messages"
                )
            may_think = is_open or (request.reasoning and "<think>" in self.template.source)
            changes["constraint"] = tool_constraint(
                request, form, stops, may_think=may_think, is_open=is_open
            )
            prepared = replace(
                prepared,
                call_format=form if has_calls else None,
                text_is_free=not request.constraint,
            )
        return replace(prepared, request=request.model_copy(update=changes), is_reasoning=is_open)

    async def _lay_out(
        self, request: Request, casting: Casting, *, uses_tools: bool
    ) -> tuple[Laid, int, tuple[LoreEntry, ...]]:
        scene, preset = casting.scene, casting.preset
        if preset and preset.format and uses_tools:
            warn_once("Chats with tools use the model's template, and not the preset's format.")
            preset = replace(preset, format=None)
        if preset is None or not _changes_the_chat(casting, preset):
            return *await fit_messages(request, self.template, self.backend), ()

        async def count_tokens(text: str) -> int:
            return await self.backend.count_tokens(text, add_bos=False)

        card = preset.card if casting.uses_card else None
        room = request.prompt_room(self.backend.info.context)
        lore = await stage(scene, preset, card, room, count_tokens)
        layout = Layout(scene, preset, self.template, request)
        return *await fit_scene(request, layout, self.backend), tuple(lore)


def _changes_the_chat(casting: Casting, preset: Preset) -> bool:
    character, scene = preset.character, casting.scene
    adds = (preset.lore, character.note.text, character.persona, character.post_history)
    is_directed = not scene.wants_greeting
    rebuilds = preset.format or character.silent_message or scene.is_simple_proxy or is_directed
    return bool(rebuilds or (casting.uses_card and preset.card) or any(adds))


def _with_preset(request: Request, preset: Preset, scene: Scene) -> Request:
    unsent = {name: value for name, value in preset.defaults.items() if name not in request.given}
    values = unsent | preset.overrides
    # Stops and bans add up: the frontend's own are still needed.
    bans = (*request.sampling.banned_phrases, *values.get("banned_phrases", ()))
    format_stops = preset.format.stop if preset.format and request.messages else ()
    stops = (*request.stop, *values.get("stop", ()), *preset.character.stop, *format_stops)
    names = [scene.names]
    if scene.impersonation is not None:
        names.append({"char": scene.user, "user": scene.char})
    expanded = (expand(stop, pair) for pair in names for stop in stops)
    values |= {"stop": list(dict.fromkeys(filter(None, expanded))), "banned_phrases": bans}
    return with_settings(request, values, {})


def _starts_a_turn(request: Request, scene: Scene, preset: Preset) -> bool:
    if not request.messages:
        return bool(request.prompt and _TURN_START.search(str(request.prompt[-1])[-2:]))
    last = (scene.history or request.messages)[-1]
    is_label = bool(selection.last_speaker(request)) or not last.content
    return last.role != "assistant" or is_label or bool(preset.character.silent_message)


def _with_prefix(request: Request, prefix: str) -> tuple[Request, str]:
    if not prefix:
        return request, ""
    if request.messages:
        warn_once("reply_prefix has no effect on a backend that lays chats out itself.")
        return request, ""
    *earlier, last = request.prompt
    if str(last).endswith(":") and not prefix[0].isspace():
        prefix = f" {prefix}"
    return request.model_copy(update={"prompt": (*earlier, f"{last}{prefix}")}), prefix
