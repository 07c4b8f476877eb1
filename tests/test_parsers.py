"""Mutated input gets an answer or a named refusal, and never any other exception."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.backend import ModelInfo
from tapster.native.chat import RemoteChat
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
from tapster.proxy.backends import bodies
from tapster.proxy.backends.kinds import KINDS
from tapster.proxy.config import load_config
from tapster.proxy.dialects.openai_shapes import DIALECT
from tapster.proxy.dialects.reading import read_chat, read_prompts
from tapster.proxy.http.body import parse_body
from tapster.webui.chats import jsonl
from tests.presets.families.test_tools import REPLIES, ROUND, TOOLS
from tests.proxy.test_llama_cpp_config import AS_PEOPLE_WRITE_IT
from tests.support.fuzzing import (
    garbled,
    is_taken_and_refused,
    mutated,
)
from tests.support.importing import import_bytes
from tests.webui.test_jsonl import HEADER, NAMES, ROWS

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


def test_requests(rig):
    sandbox, vocabulary = Sandbox(), rig().vocabulary
    info = ModelInfo("m", 512, 1, None, "", "", ("<|stop|>",))
    templates = [
        ChatTemplate(info, sandbox, chat_format(name)) for name in ("functionary-v2", "chatml")
    ]

    starts = st.sampled_from([*(sent["send"][-1]["body"] for sent in SENT), *[WITH_TOOLS] * 5])
    cases = st.tuples(starts.flatmap(mutated), *map(st.sampled_from, (templates, list(KINDS))))

    def attempt(case):
        sent, template, kind = case
        body = parse_body(json.dumps(sent).encode())
        (request, *_) = (read_chat if "messages" in body else read_prompts)(
            body, DIALECT, ""
        ).requests
        if request.messages:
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
        json.dumps(bodies.write_body(asked, KINDS[kind], "m", 512), allow_nan=False)

    try:
        assert is_taken_and_refused(cases, attempt)
    finally:
        sandbox.close()


def test_cards(tmp_path):
    library = Library(tmp_path)
    files = mutated(CARD).map(lambda card: json.dumps(card).encode()) | garbled(
        png_card(CARD, None)
    )

    def attempt(raw):
        import_bytes(raw, "card", library, name="card", replace=True)

    assert is_taken_and_refused(files, attempt, count=500)


def test_chat_files():
    def attempt(rows):
        file = jsonl.read_chat("\n".join(map(json.dumps, rows)).encode(), "t")
        lines = list(file.lines())
        again = jsonl.read_chat(jsonl.write_chat(file.chat, lines, NAMES), "t").lines()
        assert [line.swipes for line in again] == [line.swipes for line in lines]

    files = st.tuples(*(st.just(row) | mutated(row) for row in (HEADER, *ROWS)))
    assert is_taken_and_refused(files, attempt)


def test_llama_cpp_pythons_config(tmp_path):
    def attempt(config):
        (tmp_path / "c.json").write_text(json.dumps(config))
        load_config(tmp_path / "c.json", {})

    assert is_taken_and_refused(mutated(AS_PEOPLE_WRITE_IT), attempt)


def test_grammars(rig):
    vocabulary = rig().vocabulary
    source = 'root ::= ("a\\n" | [^b-d\\x41]{1,2} | more)+ # c\nmore ::= "\\U0001F98A" . root?'

    assert is_taken_and_refused(
        garbled(source),
        lambda text: Grammar(Constraint(kind="gbnf", source=text, field="f"), vocabulary),
    )


MACROS = "{{#if user}}<USER>{{else}}{{roll:2d6+1}}{{/if}}{{random:a,{{char}}}}{{trim}}\n{{pick::a::b}}{{// c}}"


@given(garbled(MACROS))
def test_macros_never_fail_and_never_expand_what_a_name_holds(text):
    assert "secret" not in expand(text, {"char": "{{hidden}}", "user": "U", "hidden": "secret"})


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
@given(data=st.data())
def test_garbled_calls_read_alike_however_they_are_split(form, data):
    def read(pieces):
        reader = CallReader(FORMATS[form], TOOLS, text_is_free=True)
        parts = [part for piece in pieces for part in reader.feed(Text(piece, ()))] + reader.flush()
        return "".join(p.text if isinstance(p, Text) else p.name + p.arguments for p in parts)

    text = data.draw(garbled(REPLIES[form]))
    assert read([text]) == read(text)
