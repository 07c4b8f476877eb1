"""Each dialect's answers, read strictly with its own SDK's types, and clients' defaults."""

import re
from itertools import islice

import anthropic.types
import openai.types
import pytest
from openai.types import CreateEmbeddingResponse, chat, responses
from pydantic import TypeAdapter

from tests.support.server import events, tapster

SAID = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "name": "wave", "parameters": {"type": "object"}, "strict": False}
CALLS = [
    ("/v1/completions", {"prompt": "Hi"}, openai.types.Completion, None),
    ("/v1/chat/completions", {"messages": SAID, "logprobs": True}, chat.ChatCompletion, chat.ChatCompletionChunk),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}, responses.Response, responses.ResponseStreamEvent),
    ("/v1/responses", {"input": "Hi", "tools": [TOOL], "tool_choice": "required"}, responses.Response, responses.ResponseStreamEvent),
    ("/v1/messages", {"messages": SAID}, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
]  # fmt: skip


@pytest.mark.parametrize(("path", "body", "whole", "event"), CALLS)
def test_an_answer_and_its_stream_have_every_required_field(server, path, body, whole, event):
    body = {"max_tokens": 24, **body}
    whole.model_validate(server.post(path, **body))
    # The SDK's type for a text chunk asks for a finish_reason, which OpenAI leaves out too.
    if event:
        with server.client.stream("POST", path, json=body | {"stream": True}) as response:
            assert list(map(TypeAdapter(event).validate_python, events(response)))


def test_the_list_of_models_has_every_required_field(server):
    assert list(map(openai.types.Model.model_validate, server.client.get("/models").json()["data"]))


@pytest.mark.parametrize(("temperature", "count"), [(1, 3), (0, 1)])
def test_mikupad_gets_the_chances_that_the_samplers_left(server, temperature, count):
    asked = {"n_probs": 10, "post_sampling_probs": True, "top_k": 3, "top_p": 1, "min_p": 0}
    answer = server.post(
        "/completion", prompt="Hi", n_predict=3, temperature=temperature, ignore_eos=True, **asked
    )

    for token in answer["completion_probabilities"]:
        chances = {each["id"]: each["prob"] for each in token["top_probs"]}
        assert len(chances) == count and sum(chances.values()) == pytest.approx(1, abs=1e-4)
        assert token["prob"] == chances[token["id"]]


MIKUPAD = {
    "temperature": 0.7, "presence_penalty": 0, "frequency_penalty": 0, "top_k": 40, "top_p": 0.95,
    "min_p": 0, "penalize_nl": False, "stream": True,
}  # fmt: skip
AS_OPENAI = {"model": "", "repetition_penalty": 1.1, "repetition_penalty_range": 256, "ban_eos_token": False, "max_tokens": 1024}  # fmt: skip
MIKUPADS_CALLS = {
    "/completion": {"prompt": "Hi", "model": "", "repeat_penalty": 1.1, "repeat_last_n": 256, "ignore_eos": False, "n_predict": -1, "n_probs": 10, "post_sampling_probs": True, "cache_prompt": True},
    "/api/extra/generate/stream": {"prompt": "Hi", "rep_pen": 1.1, "rep_pen_range": 256, "use_default_badwordsids": False, "max_length": 1024, "logprobs": 10},
    "/v1/completions": {"prompt": "Hi", "logprobs": 10, **AS_OPENAI},
    "/v1/chat/completions": {"messages": SAID, "logprobs": True, "top_logprobs": 10, **AS_OPENAI},
}  # fmt: skip


@pytest.mark.parametrize("path", MIKUPADS_CALLS)
def test_mikupads_defaults_get_tokens_and_their_chances_on_each_of_its_apis(server, path):
    with server.client.stream("POST", path, json=MIKUPAD | MIKUPADS_CALLS[path]) as response:
        assert response.status_code == 200, response.read()
        first = list(islice(events(response), 3))

    assert re.search("'top_(log)?probs': \\[{", str(first))


def test_an_empty_text_costs_kobolds_batch_nothing(tiny_model, tmp_path):
    """This model adds no special tokens. llama-server refuses such a text, and so do its routes."""
    flags = ("-m", tiny_model(), "--embedding-model", tiny_model(), "--pooling", "mean", "-t", 1)
    with tapster(tmp_path, *flags) as server:
        answer = server.post("/api/extra/embeddings", input=["Hi", ""])
        refusal = server.client.post("/embedding", json={"content": ["Hi", ""]})

    assert len(CreateEmbeddingResponse.model_validate(answer).data) == 2
    assert refusal.status_code == 400
