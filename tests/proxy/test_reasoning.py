"""Scripted models with real vocabularies and templates, through the real server."""

import json
from contextlib import contextmanager
from functools import partial

import pytest
from openai import OpenAI

from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tests.support.families import ASKED, TOOLS, say, template_path
from tests.support.llama_source import llama_library, llama_source
from tests.support.scripted_model import write_scripted_model
from tests.support.server import events, tapster

pytestmark = pytest.mark.slow

ON = {"enable_thinking": True}


@contextmanager
def scripted(folder, vocab, template, scripts, **more):
    """In each script, the last token of the first text is followed by the others' tokens."""
    llama_library()
    tokenize = Vocabulary(Model(llama_source() / f"models/ggml-vocab-{vocab}.gguf")).tokenize
    tokens = [
        [tokenize(cue)[-1], *(t for text in texts for t in tokenize(text))]
        for cue, *texts in scripts
    ]
    source = template_path(template).read_text("utf-8")
    model = write_scripted_model(vocab, tokens, folder / "model.gguf", source, **more)
    with tapster(folder, "--model", model, "--alias", "scripted", "-c", 1024, "-t", 1) as server:
        yield server


def chat(server, messages=ASKED, **fields):
    """The reasoning and the answer, which must be the same streamed and whole."""
    body = {"messages": messages, "temperature": 0, "max_tokens": 60, **fields}
    whole = server.post("/v1/chat/completions", **body)["choices"][0]["message"]
    with server.client.stream(
        "POST", "/v1/chat/completions", json=body | {"stream": True}
    ) as response:
        deltas = [event["choices"][0]["delta"] for event in events(response)]
    names = ("reasoning_content", "content")
    parts = tuple(whole.get(name) or "" for name in names)
    assert parts == tuple("".join(delta.get(name) or "" for delta in deltas) for name in names)
    return parts


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    # The model sees one token, so its own channel's name ends in a space and not in a newline.
    scripts = [
        ("model\n", "<|channel>", "thought", " Recap", ".", " Tom", ":", " asked", "<channel|>", "Yes", "!", " Ann", "?", " no"),
        ("Cue", "<|tool_call>"),
    ]  # fmt: skip
    sampling = {"temp": 0.25, "top_k": 7, "min_p": 9.0}
    with scripted(
        tmp_path_factory.mktemp("gemma"),
        "gemma-4",
        "google-gemma-4-31B-it",
        scripts,
        sampling=sampling,
    ) as server:
        yield server


THOUGHT, ANSWER = "Recap. Tom: asked", "Yes! Ann? no"


def test_reasoning_is_switched_by_every_means(gemma):
    for fields in (
        ON,
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": ON},
        {"reasoning": {"enabled": True}},
    ):
        assert chat(gemma, **fields) == (THOUGHT, ANSWER)
        assert "<|think|>" in gemma.client.get("/tapster/last-prompt").json()["prompt"]
    for fields in ({}, {"reasoning_effort": "minimal"}, {"thinking": {"type": "disabled"}}):
        assert chat(gemma, **fields) == ("", ANSWER)


def test_stops_and_bans_hold_in_the_answer_alone(gemma):
    assert chat(gemma, stop=[" Tom:", " Ann?"], **ON) == (THOUGHT, "Yes!")
    for banned in (["tom: asked", "ann? no"], ["a"]):
        thought, answer = chat(gemma, banned_strings=banned, logit_bias=[[" no", 20]], **ON)
        assert (thought, answer) == (THOUGHT, "Yes! no")
    assert chat(gemma, banned_strings=["yes"], logit_bias=[[" no", 20]], **ON) == (THOUGHT, "no")


def test_a_budget_closes_the_reasoning_and_the_answer_follows(gemma):
    assert chat(gemma, thinking_budget_tokens=2, **ON) == ("Recap.", ANSWER)
    assert chat(gemma, reasoning_effort="low", max_tokens=12) == ("Recap. Tom", ANSWER)
    text = partial(gemma.post, "/completion", prompt="<|turn>model\n", temperature=0)
    assert text(reasoning_budget=1)["content"] == f"<|channel>thought Recap<channel|>{ANSWER}"
    assert text(include_reasoning=False)["content"] == f"<|channel>thought<channel|>{ANSWER}"


def test_a_constraint_starts_after_reasoning_that_was_asked_for(gemma):
    assert chat(gemma, choice=["left"], **ON) == (THOUGHT, "left")
    assert chat(gemma, choice=["left"]) == ("", "left")
    assert chat(gemma, json_schema={"const": 7}, thinking_budget=1, **ON) == ("Recap", "7")


def test_a_call_that_begins_inside_the_reasoning_closes_it_first(gemma):
    city = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    messages = [*ASKED, say("assistant", "", reasoning_content="Cue")]

    answer = gemma.post(
        "/v1/chat/completions",
        messages=messages,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        max_tokens=60,
        **ON,
    )

    (choice,) = answer["choices"]
    assert "reasoning_content" not in choice["message"] and choice["finish_reason"] == "tool_calls"
    assert choice["message"]["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": '{"city": "Oslo"}',
    }


def test_a_files_sampler_values_lie_under_the_requests(gemma):
    settings = gemma.post("/completion", prompt="Hi", top_k=3)["generation_settings"]

    assert (settings["temperature"], settings["top_k"], settings["min_p"]) == (0.25, 3, 0.05)
    assert "general.sampling.min_p is not used" in gemma.log


def test_a_model_that_reasons_is_also_listed_as_sillytavern_needs_it(gemma, server):
    listed, plain = (
        [m["id"] for m in s.client.get("/v1/models").json()["data"]] for s in (gemma, server)
    )

    assert listed[:2] == ["scripted", "koboldcpp/scripted"] and "koboldcpp/tiny" not in plain
    assert chat(gemma, model="koboldcpp/scripted", reasoning_effort="xhigh") == (THOUGHT, ANSWER)


def test_markers_that_are_control_tokens_stay_visible(tmp_path):
    # Phi-3's vocabulary has control tokens to spare, and a template can give them any meaning.
    source = "{% for m in messages %}<|{{ m.role }}|>{% if m.reasoning_content %}<|placeholder1|>{{ m.reasoning_content }}<|placeholder2|>{% endif %}{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    script = (
        "<|assistant|>",
        "<|placeholder1|>",
        "plan",
        "<|placeholder2|>",
        "<|placeholder3|>",
        "Hello",
    )
    llama_library()
    tokenize = Vocabulary(Model(llama_source() / "models/ggml-vocab-phi-3.gguf")).tokenize
    model = write_scripted_model(
        "phi-3", [[tokenize(text)[-1] for text in script]], tmp_path / "m.gguf", source
    )

    with tapster(tmp_path, model, "-c", 256, "-t", 1) as server:
        assert chat(server) == ("plan", "Hello")
        text = server.post("/api/v1/generate", prompt="<|assistant|>")["results"][0]["text"]
        assert text == "<|placeholder1|> plan<|placeholder2|> Hello"


def test_anthropics_messages_have_blocks_streamed_and_not(gemma):
    body = {
        "system": "Text1",
        "messages": ASKED[1:],
        "max_tokens": 60,
        "stop_sequences": [" Ann"],
        "thinking": {"type": "enabled", "budget_tokens": 2},
    }

    whole = gemma.post("/v1/messages", **body)
    with gemma.client.stream("POST", "/v1/messages", json=body | {"stream": True}) as response:
        lines = [line for line in response.iter_lines() if line]
    stream = [json.loads(line.removeprefix("data: ")) for line in lines[1::2]]

    assert whole["content"] == [
        {"type": "thinking", "thinking": "Recap.", "signature": ""},
        {"type": "text", "text": "Yes!"},
    ]
    assert (whole["stop_reason"], whole["stop_sequence"]) == ("stop_sequence", " Ann")
    assert lines[::2] == [f"event: {event['type']}" for event in stream]
    assert [(e["type"], e.get("index")) for e in stream if "delta" not in e] == [
        ("message_start", None), ("content_block_start", 0), ("content_block_stop", 0),
        ("content_block_start", 1), ("content_block_stop", 1), ("message_stop", None),
    ]  # fmt: skip
    assert "".join(e.get("delta", {}).get("text", "") for e in stream) == "Yes!"
    counted = gemma.post("/v1/messages/count_tokens", **body)["input_tokens"]
    assert counted == whole["usage"]["input_tokens"] + whole["usage"]["cache_read_input_tokens"]
    refused = gemma.client.post("/v1/messages", json={"messages": 1})
    assert (refused.status_code, refused.json()["type"]) == (400, "error")


def test_a_round_of_tools_is_the_same_prompt_in_each_api(gemma):
    function, arguments = TOOLS[0]["function"], {"city": "Oslo"}
    call = {"name": "weather", "arguments": json.dumps(arguments)}
    bodies = {
        "/v1/chat/completions": {"tools": TOOLS, "messages": [say("user", "Go"), say("assistant", "So", reasoning_content="Hm", tool_calls=[{"id": "c1", "function": call}]), say("tool", "3", tool_call_id="c1")]},
        "/v1/messages": {"tools": [{"name": "weather", "description": function["description"], "input_schema": function["parameters"]}], "messages": [say("user", "Go"), say("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "So"}, {"type": "tool_use", "id": "c1", "name": "weather", "input": arguments}]), say("user", [{"type": "tool_result", "tool_use_id": "c1", "content": "3"}])]},
        "/v1/responses": {"tools": [{"type": "function", **function}], "input": [say("user", [{"type": "input_text", "text": "Go"}]), {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]}, say("assistant", "So"), {"type": "function_call", "call_id": "c1", **call}, {"type": "function_call_output", "call_id": "c1", "output": "3"}]},
    }  # fmt: skip
    prompts = set()
    for path, body in bodies.items():
        gemma.post(path, **body, max_tokens=1, **ON)
        prompts.add(gemma.client.get("/tapster/last-prompt").json()["prompt"])

    (prompt,) = prompts
    assert "Hm\n<channel|><|tool_call>call:weather" in prompt and prompt.endswith(
        "So<turn|>\n<|turn>model\n"
    )


def test_openais_client_reads_responses_streamed_and_not(gemma):
    responses = OpenAI(
        base_url=f"{gemma.url}/v1", api_key="none", http_client=gemma.client
    ).responses
    fields = {"model": "scripted", "input": "Hi", "reasoning": {"effort": "high"}}
    day = {"type": "function", "name": "day", "parameters": {"type": "object", "properties": {}}}

    with responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    called = responses.create(
        **fields, tools=[day], tool_choice="required", parallel_tool_calls=False
    )

    for response in (responses.create(**fields), streamed):
        assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, ANSWER)
    assert (called.output[-1].type, called.output[-1].name, called.output[-1].arguments) == (
        "function_call",
        "day",
        "{}",
    )
    assert responses.create(**fields, max_output_tokens=3).status == "incomplete"
