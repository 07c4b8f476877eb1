"""llama-server, llama-cpp-python's server and another Tapster, each running the 135M model."""

import json
import os
import sys

import pytest

from tests.support.apis import APIS, ask, call
from tests.support.llama_source import package_source
from tests.support.models import smol_model
from tests.support.other_packages import llama_server_program, python_environment
from tests.support.server import ServerProcess, events, tapster
from tests.support.site import OpenChat
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "What is the capital of France?"}]
SERVER_PACKAGES = ("fastapi", "pydantic-settings", "sse-starlette", "starlette-context")


@pytest.fixture(scope="module", params=["llama-server", "llama-cpp-python", "Tapster"])
def pair(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("far"), smol_model()
    if request.param == "Tapster":
        far = tapster(folder, "-m", model, "-c", 1024, "-t", 1)
    elif request.param == "llama-server":
        far = ServerProcess(
            [llama_server_program(), "-m", model, "-c", 1024, "-t", 1, "-np", 1], folder
        )
    else:
        flags = (
            "--model",
            model,
            "--host",
            "127.0.0.1",
            "--n_ctx",
            1024,
            "--n_threads",
            1,
            "--n_threads_batch",
            1,
        )
        environment = python_environment("llama-cpp-server", *SERVER_PACKAGES)
        environment["PYTHONPATH"] += f"{os.pathsep}{package_source()}"
        far = ServerProcess(
            [sys.executable, "-m", "llama_cpp.server", *flags],
            folder,
            environment,
            health="/v1/models",
        )
    size = ("-c", 1024) if request.param == "llama-cpp-python" else ()
    with far, tapster(tmp_path_factory.mktemp("near"), "--backend", far.url, *size) as near:
        yield request.param, far, near
    assert "Traceback" not in near.log


def test_it_is_recognised_and_answers_on_every_api(pair):
    title, _, near = pair

    assert f"is {title}, running" in near.log
    assert near.client.get("/props").json()["default_generation_settings"]["n_ctx"] == 1024
    for api in APIS[:3]:
        answer = ask(near, api, "The capital of France is", stream=True, stop=["ris"], max_tokens=5)
        assert (answer.text, answer.finish) == (" Pa", "stop")
    assert ask(near, "text", "One, two, three,", max_tokens=2).finish == "length"
    answer = near.post("/v1/chat/completions", messages=ASK, temperature=0, max_tokens=9)
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert near.post("/api/extra/tokencount", prompt="The capital of France is")["value"] == 5


def test_a_batch_with_choices_and_probabilities(pair):
    prompts = ["The capital of France is", "The capital of Italy is"]

    answer = pair[2].post(
        "/v1/completions",
        prompt=prompts,
        choice=[" Rome", " Paris"],
        temperature=0,
        max_tokens=5,
        logprobs=2,
    )

    assert [choice["text"] for choice in answer["choices"]] == [" Paris", " Rome"]
    assert -3 < answer["choices"][0]["logprobs"]["token_logprobs"][0] < 0


def test_a_penalty_range_of_0_keeps_its_meaning_on_the_way(pair):
    title, _, near = pair
    if title == "llama-cpp-python":
        pytest.skip("it takes no range")
    prompt = "red blue red blue red blue red blue red"
    fields = {"repeat_penalty": 5, "repeat_last_n": 0, "max_tokens": 1}

    assert ask(near, "llamacpp", prompt, **fields).text == " red"
    assert ask(near, "kobold", prompt, **fields).text != " red"


def test_a_long_chat_is_cut_by_its_count_and_a_preset_applies(pair):
    old = [{"role": role, "content": "word " * 600} for role in ("user", "assistant")]

    answer = pair[2].post(
        "/v1/chat/completions",
        model="character/pell-hartwick",
        messages=[*old, *ASK],
        max_tokens=256,
        stop=["a", "e"],
    )

    assert answer["truncated"]
    assert "draws the ale" in pair[2].client.get("/tapster/last-prompt").json()["prompt"]


def test_a_tool_call_comes_through(pair):
    title, _, near = pair
    if title != "Tapster":
        pytest.skip("it has no tool format for this model")
    tool = {
        "type": "function",
        "function": {
            "name": "look",
            "parameters": {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]},
        },
    }

    choice = near.post("/v1/chat/completions", messages=ASK, tools=[tool], tool_choice=tool)[
        "choices"
    ][0]

    assert choice["finish_reason"] == "tool_calls"
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {
        "city": "Paris"
    }


def test_abort_reaches_it_and_the_page_chats_through_it(pair):
    title, far, near = pair
    path, body = call(
        "kobold", "1, 2, 3,", stream=True, max_length=900, genkey="g", ban_eos_token=True
    )
    with near.client.stream("POST", path, json=body) as response:
        next(stream := events(response))
        near.post("/api/extra/abort", genkey="g")
        assert len(list(stream)) < 400
    words = {
        "Tapster": "(cancelled)",
        "llama-server": "cancel task",
        "llama-cpp-python": "isconnected",
    }
    until(lambda: words[title] in far.log, 20)

    chat = OpenChat.start(near, "pell-hartwick")
    chat.do("send", text="Hello.")
    until(lambda: len(chat.rows) == 3)
    chat.do("stop")
