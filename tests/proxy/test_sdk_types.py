"""Each dialect's answers, read strictly with its own SDK's types, and clients' defaults."""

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


def test_an_empty_text_costs_kobolds_batch_nothing(tiny_model, tmp_path):
    """This model adds no special tokens. llama-server refuses such a text, and so do its routes."""
    flags = ("-m", tiny_model(), "--embedding-model", tiny_model(), "--pooling", "mean", "-t", 1)
    with tapster(tmp_path, *flags) as server:
        answer = server.post("/api/extra/embeddings", input=["Hi", ""])
        refusal = server.client.post("/embedding", json={"content": ["Hi", ""]})

    assert len(CreateEmbeddingResponse.model_validate(answer).data) == 2
    assert refusal.status_code == 400
