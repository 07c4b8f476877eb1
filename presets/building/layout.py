"""Lays a scene out as one prompt: in a format, or with the model's own template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tapster.native.chat import Ending, Message, Tool
from tapster.presets.building.macros import expand, expand_story
from tapster.presets.building.scene import Scene
from tapster.presets.families.chat_template import ChatTemplate, continues
from tapster.presets.families.renderer import placeholder
from tapster.presets.files.library import Preset
from tapster.presets.files.schema import Format
from tapster.presets.settings.forms import Json

_STORY_FIELDS = (
    *("system", "description", "personality", "scenario", "persona", "wibefore", "wiafter"),
    *("anchorbefore", "anchorafter", "mesexamples"),
)


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    # What the template was given; none if a format laid the prompt out.
    messages: tuple[Message, ...] = ()

    @property
    def system_texts(self) -> tuple[str, ...] | None:
        texts = tuple(message.content for message in self.messages if message.role == "system")
        return texts if self.messages else None


@dataclass(frozen=True)
class BoundTemplate:
    """The model's template, with one request's variables and tools."""

    template: ChatTemplate
    variables: Json
    tools: tuple[Tool, ...]
    ending: Ending = "reply"

    def render(self, messages: Sequence[Message]) -> RenderedPrompt:
        text = self.template.render(messages, self.variables, self.tools, self.ending)
        return RenderedPrompt(text, tuple(messages))


@dataclass(frozen=True)
class Layout:
    scene: Scene
    preset: Preset
    bound: BoundTemplate

    @property
    def template(self) -> ChatTemplate:
        return self.bound.template

    @property
    def continues(self) -> bool:
        """Whether the model goes on with the last message, and starts none."""
        scene = self.scene
        is_last = bool(scene.history) and continues(scene.history[-1])
        return is_last and scene.impersonation is None and not self.preset.character.silent_message

    def render(
        self, examples: Sequence[list[Message]], history: Sequence[Message]
    ) -> RenderedPrompt:
        turns = self._turns(history)
        if form := self.preset.turn_format:
            return RenderedPrompt(self._in_format(form, examples, turns))
        return self._in_template(examples, turns)

    def _turns(self, history: Sequence[Message]) -> list[Message]:
        scene, character = self.scene, self.preset.character
        turns = list(history)
        if character.silent_message and turns and continues(turns[-1]):
            turns.append(
                Message(role="user", content=expand(character.silent_message, self.scene.names))
            )
        # A message that is being continued stays last.
        end = len(turns) - 1 if self.continues else len(turns)
        # One that has no text yet is not among those that a depth counts.
        length = end if self.continues and not turns[-1].content else len(turns)
        placed = [(index, 1, turn) for index, turn in enumerate(turns)]
        for depth, turn in scene.inserts:
            at = max(0, min(end, length - depth))
            # Nothing may come between a call and its result.
            while 0 < at < len(turns) and turns[at].role == "tool":
                at -= 1
            placed.append((at, 0, turn))
        turns = [turn for *_, turn in sorted(placed, key=lambda item: item[:2])]
        if scene.impersonation is not None:
            asked = scene.impersonation or character.impersonation_prompt
            turns.append(Message(role="system", content=expand(asked, self.scene.names)))
        return turns

    def _story(self, form: Format) -> str:
        scene = self.scene
        fields = scene.values | dict.fromkeys(_STORY_FIELDS, "") | scene.story | scene.names
        # Each cut of the chat is laid out from the same variables.
        story = expand_story(
            form.story,
            {name: self.template.as_text(text) for name, text in fields.items()},
            dict(scene.variables),
        )
        return story.strip() if form.trim_story else story.lstrip("\n")

    def _in_template(
        self, examples: Sequence[list[Message]], turns: list[Message]
    ) -> RenderedPrompt:
        form = self.preset.format or Format()
        # Shown as text: as real turns, the model would take them for things that were said.
        separator = expand(form.example_separator, self.scene.names).strip() or "[Example chat]"
        shown = ["\n".join([separator, *map(self.scene.labelled, each)]) for each in examples]
        start = expand(form.chat_start, self.scene.names).strip()
        story = "\n\n".join(filter(None, [self._story(form).strip(), *shown, start]))
        messages = [Message(role="system", content=story), *turns] if story or not turns else turns
        if self.scene.impersonation is None:
            rendered = self.bound.render(messages)
            if self.continues and turns[-1].name and not turns[-1].content:
                # The space after a speaker's name belongs to the reply's first word.
                return replace(rendered, text=rendered.text.removesuffix(" "))
            return rendered
        mark = placeholder()
        marked = [*messages, Message(role="user", content=mark)]
        prompt = self.template.render(marked, self.bound.variables)
        draft = self.template.as_text(self.scene.draft)
        return RenderedPrompt(prompt.partition(mark)[0] + draft, tuple(messages))

    def _in_format(
        self, form: Format, examples: Sequence[list[Message]], turns: list[Message]
    ) -> str:
        parts = [self._framed_story(form), *(self._example(form, each) for each in examples)]
        parts.append(expand(form.chat_start, self.scene.names))
        if form.opening_message and turns and turns[0].role != "user":
            opening = Message(role="user", content=expand(form.opening_message, self.scene.names))
            parts.append(self._turn(form, opening, form.first_user_prefix))
        opened = turns.pop() if self.continues else None
        parts += map(self._turn, [form] * len(turns), turns, _special_prefixes(form, turns))
        if self.scene.impersonation is None:
            name, prefix = opened.name if opened else "", form.last_assistant_prefix
            has_text = form.names == "always" or bool(name or (opened and opened.content))
            # Text cannot follow a header that stops short of the answer's marker.
            if has_text and prefix + self.template.family.answer_start == form.assistant_prefix:
                prefix = ""
            header = self._header(form, "assistant", name, prefix)
        else:
            header = self._header(form, "user", "", form.impersonation_prefix)
        text = "".join(parts) + header
        if form.collapse_whitespace:
            text = re.sub(r"\n{2,}", "\n", re.sub(r" {2,}", " ", text))
        # A space belongs to the word after it, and the model writes badly from a lone one.
        begun = self._begun(opened) if opened else self.template.as_text(self.scene.draft)
        return text + begun if begun else text.rstrip(" ")

    def _framed_story(self, form: Format) -> str:
        story, values = self._story(form), self._values("system", "")
        prefix, suffix = expand(form.story_prefix, values), expand(form.story_suffix, values)
        if prefix.strip() and form.story.startswith(form.story_prefix.strip()):
            # An older context template brings the header and the end marker itself.
            prefix, suffix = "", "\n" if suffix.endswith("\n") else ""
        if suffix == "\n" and story.endswith("\n"):
            suffix = ""
        return story and prefix + story + suffix

    def _example(self, form: Format, example: list[Message]) -> str:
        separator = expand(form.example_separator, self.scene.names)
        if form.examples == "text":
            lines = (self.template.as_text(self.scene.labelled(turn)) for turn in example)
            return separator + "".join(f"{line}\n" for line in lines)
        if form.examples == "named":
            example = [
                turn.model_copy(update={"name": self.scene.user}) if turn.role == "user" else turn
                for turn in example
            ]
        return separator + "".join(self._turn(form, turn, "") for turn in example)

    def _begun(self, message: Message) -> str:
        family = self.template.family
        if not message.reasoning:
            return message.content
        return (
            family.open + message.reasoning + (message.content and family.close + message.content)
        )

    def _turn(self, form: Format, turn: Message, prefix: str) -> str:
        suffix: str = getattr(form, f"{turn.role}_suffix")
        if turn is self.scene.post_history:
            values = self._values("system", "")
            header = expand(prefix or getattr(form, f"{turn.role}_prefix"), values)
        else:
            values = self._values(turn.role, turn.name)
            header = self._header(form, turn.role, turn.name, prefix)
        content = turn.content.removeprefix(f"{turn.name}: ") if turn.name else turn.content
        return header + self.template.as_text(content) + expand(suffix, values)

    def _values(self, role: str, own_name: str) -> dict[str, str]:
        usual = {"user": self.scene.user, "assistant": self.scene.char, "system": "System"}
        values = self.scene.names | {"name": own_name or usual[role]}
        values = {key: self.template.as_text(text) for key, text in values.items()}
        return values | {"attributes": self.preset.character.reply_attributes}

    def _header(self, form: Format, role: str, own_name: str, prefix: str) -> str:
        values = self._values(role, own_name)
        header = expand(prefix or getattr(form, f"{role}_prefix"), values)
        named = form.names == "always" or (form.names == "auto" and own_name)
        return f"{header}{values['name']}: " if named and role != "system" else header


def _special_prefixes(form: Format, turns: list[Message]) -> list[str]:
    prefixes = [""] * len(turns)
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if turns and turns[0].role != "system":
        prefixes[0] = getattr(form, f"first_{turns[0].role}_prefix")
    if users and form.last_user_prefix:
        prefixes[users[-1]] = form.last_user_prefix
    return prefixes
