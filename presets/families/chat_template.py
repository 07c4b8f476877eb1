"""Lays messages out with the model's own chat template."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from tapster.native.backend import ModelInfo
from tapster.native.chat import Ending, Message, Tool
from tapster.native.sampling.lark import any_of
from tapster.presets.families import probing
from tapster.presets.families.chat_formats.named import ChatFormat
from tapster.presets.families.family import THINK_OPEN, Family, WrittenReply, known_family
from tapster.presets.families.renderer import Renderer, placeholder
from tapster.presets.families.roles import Arrangement
from tapster.presets.families.sandbox import Sandbox, TemplateFailed, TemplateKilled
from tapster.presets.families.tools import history
from tapster.presets.families.tools.formats import GENERIC, CallFormat
from tapster.presets.settings.forms import Json

log = logging.getLogger(__name__)

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ZERO_WIDTH_SPACE = "\u200b"
_NEW_REPLY = Message(role="assistant", content="")


class ChatTemplate:
    def __init__(self, info: ModelInfo, sandbox: Sandbox, named: ChatFormat | None = None) -> None:
        self.bos, self._control_spellings = info.bos, info.control_spellings
        self.is_known = bool(named or info.chat_template)
        self.source = named.source if named else info.chat_template or CHATML
        self.stops = named.stops if named else () if self.is_known else ("<|im_end|>",)
        if not (self.is_known or info.takes_messages):
            log.warning(
                "The model has no chat template, so chat requests are laid out as ChatML. "
                "--chat-format chooses another layout."
            )
        self._plain_renderer = Renderer(self.source, info.bos, info.eos, sandbox, Family())

    @cached_property
    def renderer(self) -> Renderer:
        family = known_family(self.source)
        with suppress(TemplateKilled):
            family = family or probing.learn_family(self._plain_renderer)
        return replace(self._plain_renderer, family=family or Family(thinks=False))

    @property
    def family(self) -> Family:
        return self.renderer.family

    def learn_family(self) -> None:
        """It may run the template, so it is done once, off the event loop."""
        log.debug("The model's family: %s.", self.family.title or "unknown")

    @cached_property
    def _turn(self) -> probing.AssistantTurn:
        return probing.learn_assistant_turn(self.renderer)

    @cached_property
    def _arrangements(self) -> tuple[Arrangement, ...]:
        return probing.learn_arrangements(self.renderer, self._turn.header)

    @cached_property
    def _tool_support(self) -> probing.ToolSupport:
        return probing.learn_tool_support(self.renderer)

    @property
    def call_format(self) -> CallFormat:
        return self._tool_support.form

    @cached_property
    def controls(self) -> re.Pattern[str]:
        """Matches the first character of any text that is markup to the model."""
        # llama.cpp does not count some of these as control tokens, but reads them all the same.
        tags = re.findall(r"<\|[^<>]+>|<[^<>]+\|>", "".join(self.family.markers.markers))
        spellings = [text for text in (*self._control_spellings, *tags) if len(text) > 1]
        return re.compile(f"(?={any_of(spellings) if spellings else '(?!)'})(.)", re.DOTALL)

    def as_text(self, text: str) -> str:
        """A control token's spelling inside a message must not end the turn or start another."""
        return self.controls.sub(rf"\1{_ZERO_WIDTH_SPACE}", text)

    def render(
        self,
        messages: Sequence[Message],
        variables: Json,
        tools: Sequence[Tool] = (),
        ending: Ending = "reply",
    ) -> str:
        """A reply goes on inside a last assistant message, and otherwise starts a new one."""
        *earlier, last = messages
        if ending == "open" and not continues(last):
            mark = placeholder()
            marked = last.model_copy(update={"content": last.content + mark})
            return self.render([*earlier, marked], variables, tools, "closed").partition(mark)[0]
        begun = last if continues(last) and ending != "closed" else _NEW_REPLY
        turns = [self._as_turn(message) for message in (earlier if begun is last else messages)]
        tools = [Tool.model_validate_json(self.as_text(tool.model_dump_json())) for tool in tools]
        turns = history.for_format(
            turns, tools, self.call_format, self._tool_support.describes_tools
        )
        # Some templates show the system text only when the user speaks last.
        system = turns[0].content.strip()[:32] if turns and turns[0].role == "system" else ""
        *lenient, strictest = self._arrangements

        def attempt(arrange: Arrangement) -> str:
            if ending == "closed":
                return self._run(arrange(turns), variables, tools, starts_reply=False)
            return self._up_to_reply(arrange, turns, begun, variables, tools)

        for arrange in lenient:
            try:
                if system in (prompt := attempt(arrange)):
                    return prompt
            except TemplateFailed as error:
                log.debug("Trying a stricter order of roles: %s", error)
        return attempt(strictest)

    def _as_turn(self, message: Message) -> Message:
        content, reasoning = message.content, message.reasoning
        # Any template can be left to deal with <think>, but some refuse their own markers.
        if message.role == "assistant" and self.family.open.strip() != THINK_OPEN:
            written = self.family.take_apart(content, reasoning)
            if self.family.thinks:
                content, reasoning = written.answer, written.reasoning
        if content or message.is_plain:
            content = _labelled(message, content)
        if message.is_plain and not reasoning:
            return Message(role=message.role, content=self.as_text(content))
        labelled = message.model_copy(update={"content": content, "reasoning": reasoning})
        return Message.model_validate_json(self.as_text(labelled.model_dump_json()))

    def _up_to_reply(
        self,
        arrange: Arrangement,
        turns: list[Message],
        begun: Message,
        variables: Json,
        tools: Sequence[Tool],
    ) -> str:
        family, form = self.family, self.call_format
        turns, said_before = self._before_reply(arrange, turns)
        prompt = self._with_header(turns, variables, tools)
        written = self.written(begun)
        if written.answer or not written.is_open:
            written = replace(written, answer=_labelled(begun, written.answer))
        if not (said_before or begun.content or begun.reasoning or begun.name):
            return prompt if tools or form is GENERIC else prompt + form.text_start
        label = form.text_start if tools and form is GENERIC else ""
        bare = probing.without_opening(prompt, family)
        if not (written.reasoning or written.is_open):
            return bare + self._turn.lead + (said_before or label) + written.answer
        opened = bare + said_before + family.open + written.reasoning
        if written.is_open:
            return opened
        return opened.rstrip() + family.close + family.answer_start + label + written.answer

    def written(self, message: Message) -> WrittenReply:
        # SillyTavern may put the speaker's name ahead of the reasoning.
        text = (
            message.content.removeprefix(f"{message.name}: ") if message.name else message.content
        )
        return self.family.take_apart(text, message.reasoning)

    def _before_reply(
        self, arrange: Arrangement, turns: list[Message]
    ) -> tuple[list[Message], str]:
        """The finished turns, and any earlier text that must share its turn with the reply."""
        if self.family.thinks and self._turn.header:
            return arrange(turns), ""
        mark = placeholder()
        *finished, shared = arrange([*turns, Message(role="assistant", content=mark)])
        if shared.calls:
            return arrange(turns), ""
        return finished, shared.content.removesuffix(mark)

    def ends_with_header(self, prompt: str) -> bool:
        """Whether nothing follows the start of the assistant's turn."""
        is_bare = probing.without_opening(prompt, self.family) == prompt
        return is_bare and prompt.rstrip().endswith(self._turn.header.strip())

    def _with_header(self, turns: list[Message], variables: Json, tools: Sequence[Tool]) -> str:
        prompt = self._run(turns, variables, tools, starts_reply=True)
        header, end = self._turn.header.strip(), self._turn.end
        has_header = probing.without_opening(prompt, self.family).rstrip().endswith(header)
        if has_header or not (end and prompt.endswith(end)):
            return prompt
        # Some templates start a reply only after the user.
        asked, replying = (
            probing.after_user(self.renderer.run([probing.USER], variables, starts_reply=starts))
            for starts in (False, True)
        )
        return prompt + replying.removeprefix(asked)

    def _run(
        self, turns: list[Message], variables: Json, tools: Sequence[Tool], *, starts_reply: bool
    ) -> str:
        support, texts = self._tool_support, dict[str, str]()
        form = support.form
        turns = turns if form.next else history.one_call_a_turn(turns)
        if not support.keeps_text_beside_calls:
            turns, texts = history.without_text_beside_calls(turns, placeholder)
        tools = tools if support.describes_tools else ()
        prompt = self.renderer.run(turns, variables, tools, form, starts_reply=starts_reply)
        return history.with_text_before_calls(prompt, texts, form)


def _labelled(message: Message, content: str) -> str:
    """Chat templates have no place for a speaker's name."""
    label = f"{message.name}: " if message.name and message.role != "tool" else ""
    return label + content.removeprefix(label)


def continues(last: Message) -> bool:
    return last.role == "assistant" and not last.calls
