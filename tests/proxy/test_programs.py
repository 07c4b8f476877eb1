"""Batches, constraints and tool calls, through the clients that programs use, on the 135M model."""

import json

import httpx2
import openai
import pydantic
import pytest

from tests.support.apis import APIS, ask, call
from tests.support.models import smol_model
from tests.support.other_packages import python_environment, run_script
from tests.support.server import tapster

pytestmark = pytest.mark.slow

PROMPTS = ["Paris is the capital of", "one, two, three,", "Madrid is the capital of"]
GREEDY = {"model": "any", "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
ASK = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tapster(
        tmp_path_factory.mktemp("data"), "-m", smol_model(), "-c", 2048, "-t", 1
    ) as running:
        yield running


@pytest.fixture
def client(server):
    direct = httpx2.Client(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=direct) as made:
        yield made


def test_a_batch_comes_back_in_order_streamed_or_not_and_its_usage_adds_up(client, server):
    ids = [server.post("/extras/tokenize", input=prompt)["tokens"] for prompt in PROMPTS]
    fields = {
        **GREEDY,
        "n": 2,
        "echo": True,
        "max_tokens": 6,
        "stop": [".", ",", " and"],
        "logprobs": 1,
    }

    whole = client.completions.create(prompt=PROMPTS, **fields)
    chunks = list(
        client.completions.create(
            prompt=ids, stream=True, stream_options={"include_usage": True}, **fields
        )
    )

    streamed = [
        "".join(c.text for chunk in chunks for c in chunk.choices if c.index == n) for n in range(6)
    ]
    expected = [f"{p} {city}" for p, city in zip(PROMPTS, ("France", "four", "Spain"), strict=True)]
    assert [(c.index, c.text) for c in whole.choices] == list(enumerate(streamed))
    assert streamed[::2] == streamed[1::2] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (sum(map(len, ids)), 12)
    assert (
        chunks[-1].usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 12
    )
    logprobs = whole.choices[0].logprobs
    assert "".join(logprobs.tokens) == expected[0]
    assert logprobs.token_logprobs[0] is None and max(logprobs.token_logprobs[1:]) < 0


def test_a_chats_n_replies_differ_repeat_with_a_seed_and_share_their_prompt(client):
    def replies():
        story = [{"role": "user", "content": "Invent a name for a boat."}]
        answer = client.chat.completions.create(
            model="any", messages=story, n=3, seed=1, temperature=2, max_tokens=8
        )
        return [choice.message.content for choice in answer.choices], answer

    texts, answer = replies()

    # The first call's prompt was cold, which rounds otherwise than a cached one.
    assert len(set(texts)) == 3 and replies()[0] == replies()[0]
    assert answer.timings["prompt_n"] <= answer.usage.prompt_tokens + 2


def test_a_bad_prompt_in_a_batch_is_named(server):
    answer = server.client.post(
        "/v1/completions", json={"prompt": [*"abcdefghijkl", "x " * 3000], "max_tokens": 1}
    )

    assert answer.status_code == 400 and answer.json()["error"]["message"].startswith("Prompt 12:")


def test_the_old_openai_package_sends_a_batch(server):
    script = """import json, sys, openai
openai.api_base, openai.api_key = sys.argv[1], "unused"
answer = openai.Completion.create(model="text-davinci-003", prompt=sys.argv[2:], max_tokens=1, temperature=0)
print(json.dumps([choice.text for choice in answer.choices]))"""

    printed = run_script(
        python_environment("openai-0.28", "openai==0.28.1"), script, f"{server.url}/v1", *PROMPTS
    )

    assert json.loads(printed) == [" France", " four", " Spain"]


@pytest.mark.parametrize("field", ["choice", "guided_choice"])
def test_each_prompt_gets_one_of_the_choices(client, field):
    prompts = ["Blood is red. Colour of blood:\n", "The sky is blue. Colour of the sky:\n"] * 6

    answer = client.completions.create(
        prompt=prompts, extra_body={field: ["Red", "Blue"]}, **GREEDY
    )

    assert [choice.text for choice in answer.choices] == ["Red", "Blue"] * 6


@pytest.mark.parametrize("api", APIS)
def test_a_bad_grammar_gets_a_400_an_empty_one_is_none_and_a_good_one_stops(server, api):
    for field, value in (
        ("grammar", "root ::= ("),
        ("grammar", 'a ::= "b"'),
        ("json_schema", {"not": {}, "uniqueItems": True}),
    ):
        path, body = call(api, "Hi", stream=True, **{field: value})
        answer = server.client.post(path, json=body)
        assert answer.status_code == 400 and f"{field}: cannot be used" in answer.text

    assert ask(server, api, "One, two,", grammar="", json_schema={}, max_tokens=1).text == " three"
    answer = ask(server, api, "Hi", stream=True, grammar='root ::= "{" "}"', max_tokens=50)
    assert (answer.text, answer.finish) == ("{}", "stop")


def test_a_pydantic_model_is_filled_in(client):
    class Town(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        bridges: int = pydantic.Field(ge=1, le=99)

    asked = [{"role": "user", "content": "Describe Paris in JSON."}]

    assert isinstance(
        client.chat.completions.parse(messages=asked, response_format=Town, **GREEDY)
        .choices[0]
        .message.parsed,
        Town,
    )


def test_outlines_openai_model_works(server):
    script = """import sys, typing, openai, outlines, pydantic
class Pet(pydantic.BaseModel):
    kind: typing.Literal["cat", "dog"]
    tame: bool
client = openai.OpenAI(base_url=sys.argv[1], api_key="unused")
print(Pet.model_validate_json(outlines.from_openai(client, "any")("Invent a pet.", Pet)).kind)
print(outlines.from_vllm(client, "any")("Pick one.", typing.Literal["Red", "Blue"]))"""

    kind, colour = run_script(
        python_environment("outlines-1", "outlines>=1,<2"), script, f"{server.url}/v1"
    ).split()

    assert kind in ("cat", "dog") and colour in ("Red", "Blue")


def test_a_whole_round_of_call_and_result_through_the_stream_helper(client):
    def streamed(messages, **fields):
        with client.chat.completions.stream(
            messages=messages, tools=TOOLS, **GREEDY, **fields
        ) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    named = {"type": "function", "function": {"name": "weather"}}
    first = streamed(ASK, tool_choice=named)
    (made,) = first.message.tool_calls
    result = {"role": "tool", "tool_call_id": made.id, "content": "It is 17 degrees and sunny."}
    second = streamed([*ASK, first.message, result], tool_choice="none", max_tokens=30)

    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert (made.function.name, json.loads(made.function.arguments)) == (
        "weather",
        {"city": "Paris"},
    )
    assert "17" in second.message.content and not second.message.tool_calls


def test_a_call_that_is_cut_off_ends_with_length_and_the_older_form_is_answered_in_kind(client):
    cut = client.chat.completions.create(
        messages=ASK, tools=TOOLS[:1], tool_choice="required", max_tokens=8, **GREEDY
    ).choices[0]
    older = client.chat.completions.create(
        messages=ASK, functions=[WEATHER], function_call={"name": "weather"}, **GREEDY
    ).choices[0]
    history = [*ASK, older.message, {"role": "function", "name": "weather", "content": "Sunny."}]

    assert (cut.finish_reason, cut.message.content or None) == ("length", None)
    assert (older.finish_reason, older.message.function_call.name) == ("function_call", "weather")
    assert client.chat.completions.create(
        messages=history, functions=[WEATHER], max_tokens=9, **GREEDY
    ).choices


def test_two_streamed_calls_have_indexes_and_ids_and_one_needs_no_parameters(tiny_model, tmp_path):
    # A line break starts the next call. Each one in view costs 30, so the model takes one only.
    fields = {
        "logit_bias": {"10": 75},
        "frequency_penalty": 30,
        "repeat_last_n": 39,
        "max_tokens": 99,
    }
    with tapster(tmp_path, "-m", tiny_model(), "-t", 1) as server:
        direct = httpx2.Client(trust_env=False)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=direct)
        with client.chat.completions.stream(
            messages=ASK, tools=TOOLS[1:], tool_choice="required", extra_body=fields, **GREEDY
        ) as stream:
            choice = stream.until_done().current_completion_snapshot.choices[0]

    calls = choice.message.tool_calls
    assert [(c.index, c.function.name, c.function.arguments) for c in calls] == [
        (0, "clock", "{}"),
        (1, "clock", "{}"),
    ]
    assert calls[0].id != calls[1].id
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)


def test_the_extras_routes_count_and_round_trip(server):
    tokens = server.post("/extras/tokenize", input="Tea, 茶.")["tokens"]

    assert server.post("/extras/tokenize/count", input="Tea, 茶.") == {"count": len(tokens)}
    assert server.post("/extras/detokenize", tokens=tokens) == {"text": "Tea, 茶."}
