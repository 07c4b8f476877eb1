"""Applies a request's preset, and gives it the plain prompt that a backend takes."""

import asyncio
import re
from dataclasses import dataclass

from tapster.native.backend import Backend
from tapster.native.request import Request
from tapster.native.warn_once import warn_once
from tapster.presets import reply_rules, selection
from tapster.presets.building.fitting import fit_messages, fit_scene
from tapster.presets.building.layout import Layout
from tapster.presets.building.macros import expand
from tapster.presets.building.scene import Scene, names_in, read_scene
from tapster.presets.building.staging import stage
from tapster.presets.chat_template import ChatTemplate
from tapster.presets.fields.aliases import with_settings
from tapster.presets.files.errors import BadFile
from tapster.presets.files.library import DEFAULT, SIMPLE_PROXY, Library, Preset
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Rules
from tapster.presets.instruct_tags import expand_placeholders, has_placeholders

# A label, a turn marker or a new line. Anything else is a reply that is being continued.
_TURN_START = re.compile(r"[:>\]\n] ?\Z")


@dataclass(frozen=True)
class Prepared:
    request: Request
    preset: str | None
    cut_tokens: int
    # Ends the prompt and is shown as the reply's start.
    opening: str
    rules: reply_rules.RuleChain


@dataclass(frozen=True)
class Prompter:
    library: Library
    template: ChatTemplate
    backend: Backend

    async def prepare(self, request: Request) -> Prepared:
        scene, preset = await asyncio.to_thread(self._choose, request)
        is_chat = bool(request.messages)
        prefix = ""
        if preset:
            request = _with_preset(request, preset, scene)
            if scene.impersonation is None and _starts_a_turn(request, scene, preset):
                prefix = expand(preset.character.reply_prefix, scene.names)
        if is_chat:
            is_open = request.messages[-1].role == "assistant"
            is_open = is_open and reply_rules.opens_reasoning(request.messages[-1].content)
            prompt, cut_tokens = await self._chat_prompt(request, scene, preset)
            # Some templates open the block themselves.
            is_open = is_open or prompt.rstrip().endswith("<think>")
            if is_open and not request.reasoning:
                prompt, is_open = prompt + "\n</think>\n\n", False
            request = request.model_copy(update={"prompt": (prompt,), "messages": ()})
        else:
            cut_tokens, is_open = 0, False
            if request.expand_placeholders and has_placeholders(request):
                request = await asyncio.to_thread(expand_placeholders, request, self.template)
        request, prefix = _with_prefix(request, prefix)
        rules = preset.character.rules if preset else Rules()
        chain: list[reply_rules.Rule] = []
        if is_chat and request.reasoning_apart:
            chain.append(reply_rules.Reasoning(is_open=is_open, keep=request.reasoning))
        if rules.drop_unfinished_sentence:
            chain.append(reply_rules.WholeSentences())
        if rules.letter_by_letter:
            chain.append(reply_rules.Letters())
        opening = prefix if rules.show_prefix else ""
        return Prepared(
            request,
            preset.label if preset else None,
            cut_tokens,
            opening,
            reply_rules.RuleChain(chain),
        )

    def _choose(self, request: Request) -> tuple[Scene, Preset | None]:
        if request.messages:
            scene = read_scene(request.messages)
        else:
            scene = Scene(*names_in(selection.instructions(request)))
        stem = selection.select(request, scene.char, self.library)
        layers = [DEFAULT, *([SIMPLE_PROXY] * scene.is_simple_proxy), *filter(None, [stem])]
        try:
            preset = self.library.preset(layers)
        except BadFile as error:
            if request.model.lower().startswith(selection.MODEL_PREFIX):
                raise
            warn_once(f"{error} Requests are answered without it.")
            preset = None
        if preset:
            _name_speakers(scene, preset, stem, selection.last_speaker(request))
        return scene, preset

    async def _chat_prompt(
        self, request: Request, scene: Scene, preset: Preset | None
    ) -> tuple[str, int]:
        if not request.reasoning:
            variables = {"enable_thinking": False, **request.template_variables}
            request = request.model_copy(update={"template_variables": variables})
        if preset is None:
            return await fit_messages(request, self.template, self.backend)
        brings_system_text = any(message.role == "system" for message in request.messages)
        card = None if brings_system_text else preset.card
        character = preset.character
        adds = (card, preset.lore, character.note.text, character.persona, character.post_history)
        if not (preset.format or character.silent_message or scene.is_simple_proxy or any(adds)):
            return await fit_messages(request, self.template, self.backend)

        async def count_tokens(text: str) -> int:
            return len(await self.backend.tokenize(text, add_bos=False))

        await stage(
            scene, preset, card, request.prompt_room(self.backend.info.context), count_tokens
        )
        layout = Layout(scene, preset, self.template, request.template_variables)
        return await fit_scene(request, layout, self.backend)


def _name_speakers(scene: Scene, preset: Preset, stem: str | None, last_speaker: str) -> None:
    card, character = preset.card, preset.character
    own = (card.nickname or character.name or card.name) if card else character.name
    if stem:
        spelled = (name for name in (last_speaker, scene.char) if file_stem(name) == stem)
        scene.char = own or next(spelled, stem.title())
    scene.char = scene.char or own or "Assistant"
    scene.user = scene.user or character.user or "User"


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
    *earlier, last = request.prompt
    if str(last).endswith(":") and not prefix[0].isspace():
        prefix = f" {prefix}"
    return request.model_copy(update={"prompt": (*earlier, f"{last}{prefix}")}), prefix
