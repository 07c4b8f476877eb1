"""Mutated input gets an answer or a named refusal, and never any other exception.

FUZZ_ROUNDS multiplies the number of tries.
"""

import io
import json
import os
import random
from pathlib import Path

import pytest

from tapster.native.backend import ModelInfo
from tapster.native.chat import RemoteChat
from tapster.native.errors import TapsterError
from tapster.native.events import Text
from tapster.native.request import Constraint, EngineRequest
from tapster.native.sampling.grammar import Grammar
from tapster.presets.building.macros import expand
from tapster.presets.families.chat_formats.named import chat_format
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.sandbox import Sandbox
from tapster.presets.families.tools.formats import FORMATS
from tapster.presets.families.tools.grammar import tool_constraint
from tapster.presets.families.tools.reader import CallReader
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.importing.containers import png_card
from tapster.presets.importing.importer import import_stream
from tapster.proxy.backends import bodies
from tapster.proxy.backends.kinds import KINDS
from tapster.proxy.config import load_config
from tapster.proxy.dialects.openai_shapes import DIALECT
from tapster.proxy.dialects.reading import read_chat, read_prompts
from tapster.proxy.http.body import parse_body
from tapster.webui.chats import jsonl
from tests.presets.families.test_tools import REPLIES, ROUND, TOOLS
from tests.proxy.test_llama_cpp_config import AS_PEOPLE_WRITE_IT
from tests.webui.test_jsonl import HEADER, NAMES, ROWS

ROUNDS = range(300 * int(os.environ.get("FUZZ_ROUNDS", 1)))
ODD = (None, True, 0, -1, 2**64, 1e308, float("inf"), float("nan"), "", " ", "7", "x" * 300, "\ud83d", "\x00", "{{", "²", [], [[]], [None], {}, {"": {}})  # fmt: skip
CARD = json.loads((SHIPPED / "cards/pell-hartwick.json").read_text("utf-8"))
SENT = [
    json.loads(path.read_text("utf-8"))
    for path in sorted(Path(__file__).parent.glob("proxy/sillytavern_requests/*"))
]
WITH_TOOLS = {
    "messages": ROUND,
    "tools": [{"type": "function", "function": tool.model_dump()} for tool in TOOLS],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
}


def mutated(value, chance):
    """One value, somewhere inside, is replaced or removed."""
    if not (isinstance(value, dict | list) and value and chance.random() < 0.85):
        return chance.choice(ODD)
    copy = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del copy[key]
    else:
        copy[key] = mutated(value[key], chance)
    return copy


def garbled(text, chance):
    for _ in range(chance.randint(1, 3)):
        start, at = (chance.randrange(len(text) + 1) for _ in range(2))
        text = (
            text[:at]
            + text[start : start + chance.randint(0, 6)]
            + text[at + chance.randint(0, 6) :]
        )
    return text


def outcomes(attempt):
    """Both must occur, or the mutations test nothing."""
    seen = set()
    for seed in ROUNDS:
        try:
            attempt(random.Random(seed))
        except TapsterError:
            seen.add("refused")
        else:
            seen.add("taken")
    return seen == {"refused", "taken"}


def test_requests(rig):
    sandbox, vocabulary = Sandbox(), rig().vocabulary
    info = ModelInfo("m", 512, 1, None, "", "", ("<|stop|>",))
    templates = [
        ChatTemplate(info, sandbox, chat_format(name)) for name in ("functionary-v2", "chatml")
    ]

    def attempt(chance):
        start = chance.choice([*(sent["send"][-1]["body"] for sent in SENT), *[WITH_TOOLS] * 5])
        body = parse_body(json.dumps(mutated(start, chance)).encode())
        (request, *_) = (read_chat if "messages" in body else read_prompts)(
            body, DIALECT, ""
        ).requests
        if request.messages:
            template = chance.choice(templates)
            template.render(request.messages, {}, request.tool_use.tools)
            if constraint := tool_constraint(
                request.tool_use,
                request.constraint,
                template.call_format,
                (),
                ["<think>"],
            ):
                Grammar(constraint, vocabulary)
        chat = (
            RemoteChat(messages=request.messages, tool_use=request.tool_use)
            if request.messages
            else None
        )
        asked = EngineRequest(
            **request.settings.for_engine(),
            prompt=request.prompt,
            chat=chat,
            constraint=request.constraint,
            given=request.given,
        )
        json.dumps(
            bodies.write_body(asked, chance.choice(list(KINDS.values())), "m", 512), allow_nan=False
        )

    try:
        assert outcomes(attempt)
    finally:
        sandbox.close()


def test_cards(tmp_path):
    library, png = Library(tmp_path), png_card(CARD, None)

    def attempt(chance):
        raw = (
            garbled(png, chance)
            if chance.random() < 0.1
            else json.dumps(mutated(CARD, chance)).encode()
        )
        import_stream(io.BytesIO(raw), Path("card"), library, name="card", replace=True)

    assert outcomes(attempt)


def test_chat_files():
    def attempt(chance):
        rows = [mutated(row, chance) if chance.random() < 0.5 else row for row in (HEADER, *ROWS)]
        chat, lines = jsonl.read_chat("\n".join(map(json.dumps, rows)).encode(), "m", "t")
        _, again = jsonl.read_chat(jsonl.write_chat(chat, lines, NAMES), "m", "t")
        assert [line.swipes for line in again] == [line.swipes for line in lines]

    assert outcomes(attempt)


def test_llama_cpp_pythons_config(tmp_path):
    def attempt(chance):
        (tmp_path / "c.json").write_text(json.dumps(mutated(AS_PEOPLE_WRITE_IT, chance)))
        load_config(tmp_path / "c.json", {})

    assert outcomes(attempt)


def test_grammars(rig):
    vocabulary = rig().vocabulary
    source = 'root ::= ("a\\n" | [^b-d\\x41]{1,2} | more)+ # c\nmore ::= "\\U0001F98A" . root?'

    assert outcomes(
        lambda chance: Grammar(
            Constraint(kind="gbnf", source=garbled(source, chance), field="f"), vocabulary
        )
    )


def test_macros_never_fail_and_never_expand_what_a_name_holds():
    text = "{{#if user}}<USER>{{else}}{{roll:2d6+1}}{{/if}}{{random:a,{{char}}}}{{trim}}\n{{pick::a::b}}{{// c}}"

    for seed in ROUNDS:
        assert "secret" not in expand(
            garbled(text, random.Random(seed)),
            {"char": "{{hidden}}", "user": "U", "hidden": "secret"},
        )


@pytest.mark.parametrize("form", FORMATS)
def test_garbled_calls_read_alike_however_they_are_split(form):
    def read(pieces):
        reader = CallReader(FORMATS[form], TOOLS, text_is_free=True)
        parts = [part for piece in pieces for part in reader.feed(Text(piece, ()))] + reader.flush()
        return "".join(p.text if isinstance(p, Text) else p.name + p.arguments for p in parts)

    for seed in ROUNDS:
        text = garbled(REPLIES[form], random.Random(seed))
        assert read([text]) == read(text), text
