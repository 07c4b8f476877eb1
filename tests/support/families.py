"""Takes a chat through one of llama.cpp's templates, from the request to the reply's parts."""

import asyncio
import json
from dataclasses import dataclass

from tapster.native.backend import ModelInfo
from tapster.native.events import Done, Text, ToolCallPiece, Usage
from tapster.presets.building.builder import PreparedRequest, PromptBuilder
from tapster.presets.building.scene import Scene
from tapster.presets.building.selection import Selection
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.sandbox import Sandbox
from tapster.presets.replies.reader import ReplyReader
from tapster.proxy.dialects.openai_shapes import DIALECT
from tapster.proxy.dialects.reading import read_chat
from tests.support.llama_source import llama_source

# These are for speech or for translation, and take no chat.
_NO_CHAT = ("-tts", "-ASR", "translategemma")
PLACE = {"type": "string", "description": "Where"}
DAYS = {"type": "array", "description": "When", "items": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": {"city": PLACE, "days": DAYS}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells the forecast.", "parameters": PARAMETERS}}]  # fmt: skip
ARGUMENTS = {"city": 'Os"lo', "days": [1, 2]}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content="", **more):
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    return say("assistant", content, tool_calls=[{"id": "abcDEF123", "type": "function", "function": function}], **more)  # fmt: skip


TAVERN = [
    say("system", "Text1"), say("system", "Text2"), say("assistant", "Text3"), say("user", "Text4"),
    say("system", "Text5"), say("assistant", "Text6", name="Ada"),
    say("assistant", "Text7", name="Bo"), say("user", "Text8"),
]  # fmt: skip
ASKED = [say("system", "Text1"), say("user", "Text2")]
RESULT = say("tool", "Text4", tool_call_id="abcDEF123")


def template_names() -> list[str]:
    files = sorted((llama_source() / "models/templates").glob("*.jinja"))
    return [file.stem for file in files if not any(sign in file.stem for sign in _NO_CHAT)]


def template_path(name: str):
    return llama_source() / f"models/templates/{name}.jinja"


@dataclass
class Read:
    reasoning: str
    answer: str
    calls: list


class Speaker:
    """A model that has a template and no weights."""

    def __init__(self, name: str, sandbox: Sandbox) -> None:
        source = template_path(name).read_text("utf-8")
        self.info = ModelInfo(name, 10**6, 1, source, "<s>", "</s>", ())
        self.template = ChatTemplate(self.info, sandbox)
        self.family = self.template.family

    def prepare(self, messages, **body) -> PreparedRequest:
        (request,) = read_chat({"messages": messages, **body}, DIALECT, "").requests
        builder = PromptBuilder(self.template, self)
        return asyncio.run(builder.prepare(request, Selection(Scene(), None, uses_card=False)))

    def prompt(self, messages, **body) -> str:
        return self.prepare(messages, **body).request.prompt[0]

    def read(self, prepared: PreparedRequest, reply: str) -> Read:
        """Letter by letter, which splits every marker."""
        reader = ReplyReader(prepared.reply_format)
        events = [*(Text(letter, ()) for letter in reply), Done("eos", Usage(0), 0)]
        parts = [part for event in events for part in reader.read(event)]
        texts = [part for part in parts if isinstance(part, Text)]
        pieces = [part for part in parts if isinstance(part, ToolCallPiece)]
        calls = [
            (head.name, json.loads("".join(p.arguments for p in pieces if p.index == head.index)))
            for head in pieces
            if head.name
        ]
        reasoning, answer = (
            "".join(part.text for part in texts if part.is_reasoning == is_reasoning).strip()
            for is_reasoning in (True, False)
        )
        return Read(reasoning, answer, calls)
