"""Lays messages out with the model's own chat template."""

import json
import logging
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tapster.native.backend import ModelInfo
from tapster.native.chat import Message, Role, Tool, ToolCall
from tapster.presets.families.chat_formats.named import ChatFormat
from tapster.presets.families.roles import ARRANGEMENTS, Arrangement
from tapster.presets.families.sandbox import Sandbox, TemplateFailed
from tapster.presets.families.tools import history
from tapster.presets.families.tools.formats import FORMATS, GENERIC, CallFormat, heads_pattern
from tapster.presets.families.tools.namespace import namespace

log = logging.getLogger(__name__)

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# SillyTavern's ordinary order: a card in parts, a greeting, a note at a depth, two speakers.
_PROBE: tuple[Role, ...] = (
    "system", "system", "assistant", "user", "system", "assistant", "assistant", "user",
)  # fmt: skip
_THINK = "<think>"
_ZERO_WIDTH_SPACE = "\u200b"


def placeholder() -> str:
    """Stands for a message's text, to find where a template puts it."""
    return f"m{secrets.token_hex(12)}"


class ChatTemplate:
    def __init__(self, info: ModelInfo, sandbox: Sandbox, named: ChatFormat | None = None) -> None:
        self.bos, self._eos = info.bos, info.eos
        self._sandbox = sandbox
        self.is_known = bool(named or info.chat_template)
        self.source = named.source if named else info.chat_template or CHATML
        self.stops = named.stops if named else () if self.is_known else ("<|im_end|>",)
        if not (self.is_known or info.takes_messages):
            log.warning(
                "The model has no chat template, so chat requests are laid out as ChatML. "
                "--chat-format chooses another layout."
            )
        spellings = [re.escape(text) for text in info.control_spellings if len(text) > 1]
        self._controls = re.compile(f"(?={'|'.join(spellings) or '(?!)'})(.)", re.DOTALL)

    def render(
        self, messages: Sequence[Message], variables: dict[str, Any], tools: Sequence[Tool] = ()
    ) -> str:
        """Ends where the assistant writes next, which is inside a last assistant message."""
        *earlier, last = messages
        safe = [*map(self._as_turn, earlier), self._as_turn(last, is_open=continues(last))]
        tools = [Tool.model_validate_json(self.as_text(tool.model_dump_json())) for tool in tools]
        form, is_continued = self.call_format, continues(last)
        if form is GENERIC:
            safe, tools = history.as_plain_chat(safe, tools), []
        # Some templates show the system text only when the user speaks last.
        system = safe[0].content.strip()[:32] if safe[0].role == "system" else ""
        for arrange in self._arrangements:
            turns = arrange(safe) if form.next else history.one_call_a_turn(arrange(safe))
            is_last_try = arrange is self._arrangements[-1]
            try:
                prompt = self._render(turns, variables, tools, is_continued=is_continued)
            except TemplateFailed as error:
                if is_last_try:
                    raise
                log.debug("Trying a stricter order of roles: %s", error)
            else:
                if is_last_try or system in prompt:
                    break
        can_only_be_text = not (tools or is_continued or form is GENERIC)
        return prompt + form.text_start if can_only_be_text else prompt

    def as_text(self, text: str) -> str:
        """A control token's spelling inside a message must not end the turn or start another."""
        return self._controls.sub(rf"\1{_ZERO_WIDTH_SPACE}", text)

    def _as_turn(self, message: Message, *, is_open: bool = False) -> Message:
        # Chat templates have no place for a speaker's name.
        label = f"{message.name}: " if message.name and message.role != "tool" else ""
        content = label + message.content.removeprefix(label)
        if message.is_plain:
            return Message(role=message.role, content=content if is_open else self.as_text(content))
        labelled = message.model_copy(update={"content": content if message.content else ""})
        return Message.model_validate_json(self.as_text(labelled.model_dump_json()))

    @cached_property
    def call_format(self) -> CallFormat:
        """The one in which the template writes an earlier call."""
        if "tools" not in self.source:
            return GENERIC
        name, arguments = placeholder(), json.dumps({"place": "inn"})
        parameters = {
            "type": "object",
            "properties": {"place": {"type": "string", "description": "x"}},
        }
        tool = Tool(name=name, description=placeholder(), parameters=parameters)
        chat = [
            Message(role="user", content="Go."),
            Message(
                role="assistant",
                content="",
                calls=(ToolCall(id="", name=name, arguments=arguments),),
            ),
            Message(role="tool", content="Done.", name=name),
        ]
        for form in FORMATS.values():
            with suppress(TemplateFailed):
                prompt = self._run(chat, {}, [tool], form, add_generation_prompt=True)
                call = (
                    f"(?:{heads_pattern(form.later or form.opening, name)}){re.escape(arguments)}"
                )
                if tool.description in prompt and re.search(call, prompt):
                    return form
        return GENERIC

    @cached_property
    def _arrangements(self) -> tuple[Arrangement, ...]:
        # Some templates raise no error, but drop a mid-chat note or move it to the top.
        probe = [Message(role=role, content=placeholder()) for role in _PROBE]
        texts = [message.content for message in probe]
        for index, arrange in enumerate(ARRANGEMENTS):
            try:
                prompt = self._render(arrange(probe), {}, (), is_continued=False)
            except TemplateFailed:
                continue
            if re.findall("|".join(texts), prompt) == texts:
                return ARRANGEMENTS[index:]
        log.warning("The model's chat template fails on a test chat, or leaves messages out.")
        return ARRANGEMENTS[-1:]

    def _render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        tools: Sequence[Tool],
        *,
        is_continued: bool,
    ) -> str:
        form = self.call_format
        if not is_continued:
            return self._run(messages, variables, tools, form, add_generation_prompt=True)
        # Templates trim a message and close it, so the text to continue is added afterwards.
        *earlier, last = messages
        mark = placeholder()
        marked = [*earlier, Message(role="assistant", content=mark)]
        prompt = self._run(marked, variables, tools, form, add_generation_prompt=False)
        head, found, _ = prompt.partition(mark)
        if not found:
            raise TemplateFailed("it leaves the last assistant message out")
        if last.content.lstrip().startswith(_THINK):
            head = re.sub(r"<think>\s*(</think>\s*)?\Z", "", head)
        return head + last.content

    def _run(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        tools: Sequence[Tool],
        form: CallFormat,
        *,
        add_generation_prompt: bool,
    ) -> str:
        fixed: dict[str, Any] = {
            "messages": [history.for_template(message, form) for message in messages],
            "add_generation_prompt": add_generation_prompt,
            "bos_token": self.bos,
            "eos_token": self._eos,
        }
        if tools:
            fixed["tools"] = list(map(history.described, tools))
            fixed["functions_namespace"] = namespace(tools, "")
            fixed["indented_namespace"] = namespace(tools, "  ")
        return self._sandbox.render(self.source, variables | fixed)


def continues(last: Message) -> bool:
    return last.role == "assistant" and not last.calls
