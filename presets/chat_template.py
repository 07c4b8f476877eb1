"""Lays messages out with the model's own chat template."""

import logging
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tapster.native.backend import ModelInfo
from tapster.native.request import Message, Role
from tapster.presets.roles import ARRANGEMENTS, Arrangement
from tapster.presets.sandbox import Sandbox, TemplateFailed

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
    def __init__(self, info: ModelInfo, sandbox: Sandbox) -> None:
        self.bos, self._eos = info.bos, info.eos
        self._sandbox = sandbox
        self.source = info.chat_template or CHATML
        if not info.chat_template:
            log.warning("The model has no chat template, so chat requests are laid out as ChatML.")
        spellings = [re.escape(text) for text in info.control_spellings if len(text) > 1]
        self._controls = re.compile(f"(?={'|'.join(spellings) or '(?!)'})(.)", re.DOTALL)

    def render(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
        """Ends where the assistant writes next, which is inside a last assistant message."""
        *earlier, last = messages
        safe = [*map(self._as_turn, earlier), self._as_turn(last, is_open=last.role == "assistant")]
        *preferred, strictest = self._arrangements
        for arrange in preferred:
            try:
                return self._render(arrange(safe), variables)
            except TemplateFailed as error:
                log.debug("Trying a stricter order of roles: %s", error)
        return self._render(strictest(safe), variables)

    def as_text(self, text: str) -> str:
        """A control token's spelling inside a message must not end the turn or start another."""
        return self._controls.sub(rf"\1{_ZERO_WIDTH_SPACE}", text)

    def _as_turn(self, message: Message, *, is_open: bool = False) -> Message:
        # Chat templates have no place for a speaker's name.
        label = f"{message.name}: " if message.name else ""
        content = label + message.content.removeprefix(label)
        return Message(role=message.role, content=content if is_open else self.as_text(content))

    @cached_property
    def _arrangements(self) -> tuple[Arrangement, ...]:
        # Some templates raise no error, but drop a mid-chat note or move it to the top.
        probe = [Message(role=role, content=placeholder()) for role in _PROBE]
        texts = [message.content for message in probe]
        for index, arrange in enumerate(ARRANGEMENTS):
            try:
                prompt = self._render(arrange(probe), {})
            except TemplateFailed:
                continue
            if re.findall("|".join(texts), prompt) == texts:
                return ARRANGEMENTS[index:]
        log.warning("The model's chat template fails on a test chat, or leaves messages out.")
        return ARRANGEMENTS[-1:]

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        *earlier, last = messages
        if last.role != "assistant":
            return self._run(messages, variables, add_generation_prompt=True)
        # Templates trim a message and close it, so the text to continue is added afterwards.
        mark = placeholder()
        marked = [*earlier, Message(role="assistant", content=mark)]
        head, found, _ = self._run(marked, variables, add_generation_prompt=False).partition(mark)
        if not found:
            raise TemplateFailed("it leaves the last assistant message out")
        if last.content.lstrip().startswith(_THINK):
            head = re.sub(r"<think>\s*(</think>\s*)?\Z", "", head)
        return head + last.content

    def _run(
        self, messages: list[Message], variables: dict[str, Any], *, add_generation_prompt: bool
    ) -> str:
        fixed = {
            "messages": [message.model_dump(exclude={"name"}) for message in messages],
            "add_generation_prompt": add_generation_prompt,
            "bos_token": self.bos,
            "eos_token": self._eos,
        }
        return self._sandbox.render(self.source, variables | fixed)
