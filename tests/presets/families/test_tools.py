"""Each format's prompt, grammar and reader, against llama.cpp's copies of the models' templates."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.backend import ModelInfo
from tapster.native.chat import ToolUse
from tapster.native.events import Text, ToolCallPiece
from tapster.native.request import Thinking
from tapster.native.sampling.grammar import Grammar
from tapster.presets.families.chat_formats.named import chat_format
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.tools.formats import FORMATS
from tapster.presets.families.tools.grammar import tool_constraint
from tapster.presets.families.tools.reader import CallReader
from tapster.proxy.dialects import chats
from tests.support.fuzzing import tries
from tests.support.llama_source import llama_source

CITY = {
    "city": {"type": "string", "description": "Where", "maxLength": 12},
    "unit": {"enum": ["c", "f"], "description": "Scale"},
}
TOOLS = chats.read_tools({
    "functions": [
        {"name": "weather", "description": "Tells it.", "parameters": {"properties": CITY, "required": ["city"]}},
        {"name": "weather_now", "description": "No parameters.", "parameters": {"properties": {}}},
    ]
}).tools  # fmt: skip
ARGS = '{"city": "Oslo"}'
CALL = {"id": "abcDEF123", "function": {"name": "weather", "arguments": ARGS}}
ROUND = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Cold?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcDEF123", "content": "3"},
]
NAMESPACE = (
    "// Supported function definitions that should be called when necessary.\n"
    "namespace functions {\n\n// Tells it.\ntype weather = (_: {\n// Where\ncity: string,\n"
    '// Scale\nunit?: "c" | "f",\n}) => any;\n\n'
)
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {ARGS}}}\n</tool_call>'
# A template or a chat_format; its call format; and what its prompt holds, in order, to its end.
PROMPTS = {
    "Qwen-Qwen2.5": ("hermes", '<tools>\n{"type": "function", "function": {"name": "weather"', HERMES, "user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n"),
    "Qwen-Qwen3-0": ("hermes", "<tools>", HERMES, "<|im_start|>assistant\n"),
    "NousResearch-Hermes-2": ("hermes", "<tools>", HERMES, "tool\n<tool_response>\n3", "<|im_start|>assistant\n"),
    "meta-llama-Llama-3.1": ("llama-3", "Environment: ipython\n", '"name": "weather"', f'{{"name": "weather", "parameters": {ARGS}}}<|eot_id|>', 'ipython<|end_header_id|>\n\n"3"', "assistant<|end_header_id|>\n\n"),
    "mistralai-Mistral-Nemo": ("mistral-nemo", "[AVAILABLE_TOOLS][", "Cold?", f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGS}, "id": "abcDEF123"}}]</s>', '[TOOL_RESULTS]{"content": 3, "call_id": "abcDEF123"}[/TOOL_RESULTS]'),
    "Mistral-Small-3.2": ("mistral", "[AVAILABLE_TOOLS]", f"[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{ARGS}", "[TOOL_RESULTS]abcDEF123[TOOL_CONTENT]3[/TOOL_RESULTS]"),
    "mistralai-Ministral-3": ("mistral", "[AVAILABLE_TOOLS]", f"[TOOL_CALLS]weather[ARGS]{ARGS}", "[TOOL_RESULTS]3[/TOOL_RESULTS]"),
    "meetkai-functionary-medium-v3.2": ("functionary-v3", "type weather = (_: {", f">>>weather\n{ARGS}<|eot_id|>", "tool<|end_header_id|>\n\n3", "\n\n>>>"),
    "functionary-v2": ("functionary-v2", f"<|from|>system\n<|recipient|>all\n<|content|>{NAMESPACE}", "when necessary\n<|from|>system", f"Cold?\n<|from|>assistant\n<|recipient|>weather\n<|content|>{ARGS}<|stop|>\n<|from|>weather\n<|recipient|>all\n<|content|>3\n<|from|>assistant\n<|recipient|>"),
    "functionary-v1": ("functionary-v1", f"system:\n{NAMESPACE}", "when necessary<|END_OF_SYSTEM|>\n", f"user:\nCold?<|END_OF_USER|>\nassistant:\n<|START_OF_FUNCTION_CALL|>weather:\n{ARGS}<|END_OF_FUNCTION_CALL|>\nfunction name=weather:\n3<|END_OF_FUNCTION_RESULT|>\nassistant:\n"),
    "functionary": ("functionary", "  type weather = (_: {\n    // Where\n    city: string,", "} // namespace functions\n\nsystem:\nA chat", f"user:\n</s>Cold?</s>\nassistant to=functions.weather:\n{ARGS}</s>\nfunction name=functions.weather:\n3\nassistant"),
    "chatml-function-calling": ("generic", "Be brief.\n\nYou have access to the following functions:\n\nfunctions.weather:\nTells it.\n{", f"assistant\nfunctions.weather:\n{ARGS}<|im_end|>", "returned:\n3<|im_end|>\n<|im_start|>assistant\n"),
    "google-gemma-2": ("generic", "functions.weather:", ARGS, "3<end_of_turn>\n<start_of_turn>model\n"),
    "Qwen3-Coder": ("qwen-coder", "<tools>", "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>", "<|im_start|>assistant\n"),
}  # fmt: skip
TRICKY = '{"city": "}\\"\\\\{"}'
BARE = json.loads(TRICKY)["city"]
DSML = f'Hm.\n\n<｜DSML｜CALLS>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">{BARE}</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name="weather_now">\n</｜DSML｜invoke>\n</｜DSML｜CALLS>'
# What a model writes for "Hm." and two calls; where a format allows less, as much as it does.
REPLIES = {
    "hermes": f'Hm.\n\n<tool_call>\n{{"name": "weather", "arguments": {TRICKY}}}\n</tool_call>\n<tool_call>\n{{"name": "weather_now", "arguments": {{}}}}\n</tool_call>',
    "mistral-nemo": f'Hm.[TOOL_CALLS][{{"name": "weather", "arguments": {TRICKY}, "id": "abcDEF123"}}, {{"name": "weather_now", "arguments": {{}}}}]',
    "mistral": f"Hm.[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]{TRICKY}[TOOL_CALLS]weather_now[ARGS]{{}}",
    "qwen-coder": f"Hm.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n{BARE}\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
    "glm": f"Hm.\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{BARE}</arg_value>\n</tool_call>\n<tool_call>weather_now\n</tool_call>",
    "gemma-4": f'Hm.<|tool_call>call:weather{{city:<|"|>{BARE}<|"|>}}<tool_call|><|tool_call>call:weather_now{{}}<tool_call|>',
    "harmony": f"Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{TRICKY}",
    "deepseek-r1": f"Hm.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{TRICKY}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather_now\n```json\n{{}}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3": f"Hm.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{TRICKY}<｜tool▁call▁end｜><｜tool▁call▁begin｜>weather_now<｜tool▁sep｜>{{}}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-v3-2": DSML.replace("CALLS", "function_calls"),
    "deepseek-v4": DSML.replace("CALLS", "tool_calls"),
    "kimi-k2": f"Hm.<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{TRICKY}<|tool_call_end|><|tool_call_begin|>functions.weather_now:1<|tool_call_argument_begin|>{{}}<|tool_call_end|><|tool_calls_section_end|>",
    "kimi-k3": f'Hm.<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|><|open|>argument key="city" type="string"<|sep|>{BARE}<|close|>argument<|sep|><|close|>call<|sep|><|open|>call tool="weather_now" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
    "nemotron-2": f'Hm.<TOOLCALL>[{{"name": "weather", "arguments": {TRICKY}}}, {{"name": "weather_now", "arguments": {{}}}}]</TOOLCALL>',
    "cohere": f'Hm.<|START_ACTION|>[\n    {{"tool_call_id": "0", "tool_name": "weather", "parameters": {TRICKY}}},\n    {{"tool_call_id": "1", "tool_name": "weather_now", "parameters": {{}}}}\n]<|END_ACTION|>',
    "minimax-m2": f'Hm.\n<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">{BARE}</parameter>\n</invoke>\n<invoke name="weather_now">\n</invoke>\n</minimax:tool_call>',
    "llama-3": f'<|python_tag|>{{"name": "weather", "parameters": {TRICKY}',
    "functionary-v3": f"all\nHm.>>>weather\n{TRICKY}>>>weather_now\n{{}}",
    "functionary-v2": f"all\n<|content|>Hm.\n<|from|>assistant\n<|recipient|>weather\n<|content|>{TRICKY}\n<|from|>assistant\n<|recipient|>weather_now\n<|content|>{{}}<|stop|>",
    "functionary-v1": f"Hm.\n<|START_OF_FUNCTION_CALL|>weather:\n{TRICKY}",
    "functionary": f" to=functions.weather:\n{TRICKY}",
    "generic": f"message:\nHm.\nfunctions.weather:\n{TRICKY}\nfunctions.weather_now:\n{{}}",
}  # fmt: skip


@pytest.fixture
def template(sandbox):
    def make(name):
        files = sorted((llama_source() / "models/templates").glob(f"{name}*"))
        source, named = (files[0].read_text("utf-8"), None) if files else (None, chat_format(name))
        return ChatTemplate(ModelInfo("m", 512, 1, source, "<s>", "</s>", ()), sandbox, named)

    return make


@pytest.mark.parametrize("name", PROMPTS)
def test_a_round_is_laid_out_as_the_family_expects(template, name):
    made, (form, *parts) = template(name), PROMPTS[name]
    other = {"id": "call_with_a_long_id", "function": {"name": "weather_now", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": other["id"], "content": "Now it hails."}
    parallel = [*ROUND[:2], {"role": "assistant", "tool_calls": [CALL, other]}, ROUND[3], result]

    rest = prompt = made.render(chats.messages(ROUND), {}, TOOLS)

    assert made.call_format.name == form
    for part in parts:
        assert part in rest, prompt
        rest = rest.partition(part)[2]
    assert rest == "" and "Be brief." in prompt
    assert "Now it hails." in made.render(chats.messages(parallel), {}, TOOLS)
    assert made.render(chats.messages(ROUND[:2]), {}).endswith(
        FORMATS[form].text_start * (form != "generic")
    )


def read(form, pieces):
    reader = CallReader(FORMATS[form], TOOLS, text_is_free=True)
    parts = [part for piece in pieces for part in reader.feed(Text(piece, ()))] + reader.flush()
    calls = [part for part in parts if isinstance(part, ToolCallPiece)]
    whole = [
        (head.name, "".join(call.arguments for call in calls if call.index == head.index))
        for head in calls
        if head.name
    ]
    return "".join(part.text for part in parts if isinstance(part, Text)), whole, reader.is_cut


def accepts(vocabulary, constraint, text, thinking=None):
    grammar = Grammar(constraint, vocabulary, thinking)
    for token in [*text.encode(), vocabulary.eos]:
        if not grammar.allows(token):
            return False
        grammar.accept(token)
    return True


def constraint_of(form, thought_starts=(), tools=TOOLS, **fields):
    return tool_constraint(ToolUse(tools=tools, **fields), None, FORMATS[form], (), thought_starts)


@pytest.mark.parametrize("form", FORMATS)
def test_a_reply_reads_alike_however_it_is_split_and_no_cut_leaks_markup(form):
    reply = REPLIES[form]
    text = "Hm." * ("Hm." in reply)
    calls = [("weather", TRICKY), ("weather_now", "{}")][: 1 + ("_now" in reply)]

    for pieces in [list(reply), *([reply[:at], reply[at:]] for at in range(len(reply) + 1))]:
        assert read(form, pieces) == (text, calls, False)
    for at in range(reply.index("weather"), len(reply)):
        cut_text, cut_calls, is_cut = read(form, [reply[:at]])
        assert cut_text.strip() == text
        assert is_cut == (cut_calls != calls[: len(cut_calls)])
    for plain in ("No call <tool {x} >> [TOOL", "", "{}"):
        assert read(form, list(FORMATS[form].text_start + plain)) == (plain, [], False)


@pytest.mark.parametrize("form", FORMATS)
def test_the_grammar_takes_what_the_family_writes_and_no_wrong_call(rig, form):
    vocabulary, reply, auto = rig().vocabulary, REPLIES[form], constraint_of(form)
    text = FORMATS[form].text_start + "Just words."

    assert accepts(vocabulary, auto, reply) and accepts(vocabulary, auto, text)
    assert not accepts(vocabulary, auto, reply.replace("weather", "storm"))
    assert not accepts(vocabulary, auto, reply.replace("city", "town"))
    assert not accepts(vocabulary, constraint_of(form, tool_choice="required"), text)
    assert accepts(vocabulary, constraint_of(form, parallel_calls=False), reply) == (
        "_now" not in reply
    )
    if none := constraint_of(form, tool_choice="none"):
        assert accepts(vocabulary, none, text) and not accepts(vocabulary, none, reply)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_thought_may_come_first_and_may_mention_the_markup(rig, choice):
    vocabulary, thought = rig().vocabulary, "Use <tool_call> here.</think>\n\n"

    for is_open in (False, True):
        constraint = constraint_of("hermes", ["<think>"], tool_choice=choice)
        thinking = Thinking(is_open=is_open, is_expected=True)
        assert accepts(
            vocabulary, constraint, "<think>" * (not is_open) + thought + HERMES, thinking
        )
        assert accepts(vocabulary, constraint, HERMES, thinking) != is_open


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("is_parallel", [False, True])
@tries(4)
@given(seed=st.integers(0, 99))
def test_whatever_a_model_writes_under_the_grammar_is_a_valid_call(rig, form, is_parallel, seed):
    constraint = constraint_of(form, tool_choice="required", parallel_calls=is_parallel)
    reply = rig().complete("Go", 1500, constraint=constraint, sampling={"seed": seed})

    text, calls, is_cut = read(form, [e.text for e in reply.events if isinstance(e, Text)])

    assert text == "" and calls
    # Nothing limits the number of parallel calls. In three formats this model likes the letter that
    # opens another so much that it does not stop in 8,000 tokens. One call must always end.
    assert (reply.done.finish == "eos" and not is_cut) or (is_parallel and len(calls) > 4)
    for name, arguments in calls[: -1 if is_cut else None]:
        keys = json.loads(arguments).keys()
        assert {"city"} <= keys <= CITY.keys() if name == "weather" else not keys


SHORT = {"type": "string", "maxLength": 3}
NESTED = {
    "type": "object",
    "$defs": {"spot": {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}, "Tag": SHORT}, "required": ["x"], "additionalProperties": False}},
    "properties": {
        "route": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "minItems": 1, "maxItems": 2},
        "note": {"anyOf": [{"enum": ["a b", "c"]}, {"type": "null"}]},
        "fast": {"type": "boolean"},
        "code": {"type": "string", "enum": ["7", "true"]},
    },
    "required": ["route", "code"],
    "additionalProperties": False,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gemma-4", "qwen-coder", "deepseek-v4", "kimi-k3"])
def test_arguments_in_any_notation_come_back_as_json_that_fits_the_schema(rig, form):
    engine, tools = (
        rig(),
        chats.read_tools({"functions": [{"name": "go", "parameters": NESTED}]}).tools,
    )
    constraint = constraint_of(form, tools=tools, tool_choice="required", parallel_calls=False)
    for seed in range(12):
        reply = engine.complete(
            "Go", 1500, constraint=constraint, sampling={"seed": seed, "temperature": 3}
        )
        reader = CallReader(FORMATS[form], tools, text_is_free=True)
        parts = [part for letter in reply.text for part in reader.feed(Text(letter, ()))]

        jsonschema.validate(
            json.loads("".join(p.arguments for p in parts if isinstance(p, ToolCallPiece))), NESTED
        )
