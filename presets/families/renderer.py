"""Runs a template on messages just as they are."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from tapster.native.chat import Message, Tool
from tapster.presets.families.family import Family
from tapster.presets.families.sandbox import Sandbox
from tapster.presets.families.tools import history
from tapster.presets.families.tools.formats import GENERIC, CallFormat
from tapster.presets.families.tools.namespace import namespace
from tapster.presets.settings.forms import Json


def placeholder() -> str:
    """Stands for a message's text, to find where a template puts it."""
    return f"m{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Renderer:
    source: str
    bos: str
    eos: str
    sandbox: Sandbox
    family: Family

    def run(
        self,
        messages: Sequence[Message],
        variables: Json | None = None,
        tools: Sequence[Tool] = (),
        form: CallFormat = GENERIC,
        *,
        starts_reply: bool,
    ) -> str:
        turns = history.for_template(messages, form)
        fixed: Json = {
            "messages": list(map(self._with_reasoning, turns, messages)),
            "add_generation_prompt": starts_reply,
            "bos_token": self.bos,
            "eos_token": self.eos,
        }
        described = list(map(history.described, tools))
        if tools:
            fixed["tools"] = described
            fixed["functions_namespace"] = namespace(tools, "")
            fixed["indented_namespace"] = namespace(tools, "  ")
        # Llama 3's templates and firefunction's ask for these. A time would defeat the cache.
        today = date.today()
        usual = {"date_string": f"{today:%d %b %Y}", "datetime": f"{today:%b %d %Y}"}
        if "functools" in self.source:
            usual["functions"] = json.dumps(described, indent=2, ensure_ascii=False)
        return self.sandbox.render(self.source, usual | (variables or {}) | fixed)

    def _with_reasoning(self, turn: Json, message: Message) -> Json:
        family, reasoning = self.family, message.reasoning
        if not reasoning:
            needs_field = family.history == "always" and message.role == "assistant"
            return turn | {"reasoning_content": ""} if needs_field else turn
        if family.history == "inline":
            return turn | {"content": family.open + reasoning + family.close + message.content}
        if family.history == "alone" and message.calls and message.content:
            turn, reasoning = turn | {"content": ""}, f"{reasoning}\n\n{message.content}"
        # Templates differ in what they call it.
        return turn | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
