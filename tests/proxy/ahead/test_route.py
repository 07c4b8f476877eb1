"""The request with which a frontend tells its next prompt."""

import pytest

from tests.support.apis import APIS, ask, call
from tests.support.frontend import sentence
from tests.support.server import reading_ahead, tapster


def tell(server, path, body):
    """Returns once the prompt has been read."""
    with reading_ahead(server):
        assert server.post(f"/tapster/ahead{path}", **body) == {"accepted": True}


@pytest.mark.parametrize("api", APIS)
def test_a_request_that_was_told_evaluates_one_token_and_gets_the_same_reply(server, api):
    prompt = sentence(api, 8)
    tell(server, *call(api, prompt, max_tokens=4))

    told = ask(server, api, prompt, max_tokens=4)
    cold = ask(server, api, prompt, max_tokens=4, cache_prompt=False)

    assert told.timings["prompt_n"] == 1 < cold.timings["prompt_n"]
    assert told.text == cold.text


@pytest.mark.parametrize("api", APIS)
def test_what_follows_the_text_that_is_being_typed_is_left_unread(server, api):
    typed, rest = sentence(("typing", api), 8), " And the rest."
    path, body = call(api, typed + rest, max_tokens=4)
    tell(server, path, body | {"typing": typed})

    timings = ask(server, api, typed + rest, max_tokens=4).timings

    assert timings["prompt_n"] >= len(rest) and timings["cache_n"] >= len(typed)


def test_a_request_that_follows_at_once_gets_the_same_reply(server):
    path, body = call("llamacpp", sentence("hasty", 60), max_tokens=4)
    server.post(f"/tapster/ahead{path}", **body)

    hasty, cold = (server.post(path, **body, cache_prompt=reuses) for reuses in (True, False))

    assert hasty["content"] == cold["content"]


def test_it_is_read_for_its_own_caller_alone(server):
    prompt = sentence("salted", 8)
    path, body = call("llamacpp", prompt, cache_salt="mine")
    tell(server, path, {"prompt": {"one_of": [[[body]]]}})

    def reused(salt):
        return ask(server, "llamacpp", prompt, max_tokens=1, cache_salt=salt).timings["cache_n"]

    assert reused("yours") == 0 < reused("mine")


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ({"one_of": []}, "prompt.one_of"),
        ({"one_of": "text"}, "prompt.one_of"),
        ({"one_of": ["text"]}, "prompt.one_of"),
        ({"one_of": [{"prompt": "text"}] * 7}, "prompt.one_of"),
        ({"one_of": [{"prompt": "text", "cache_salt": salt} for salt in "ab"]}, "cache_salt"),
        ({"one_of": [{"prompt": "text", "temperature": "warm"}]}, "temperature"),
        ({"one_of": [{"prompt": "text", "typing": 5}]}, "typing"),
        ({"one_of": [{"prompt": "text", "typing": "te"}, {"prompt": "text"}]}, "typing"),
        (["one", "two"], "one prompt"),
    ],
)
def test_a_bad_one_is_refused_by_name(server, prompt, named):
    response = server.client.post("/tapster/ahead/completion", json={"prompt": prompt})

    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_it_needs_the_key_and_its_text_is_kept_nowhere(tiny_model, tmp_path):
    flags = ("--model", tiny_model(), "--ctx-size", 512, "--api-key", "key", "--verbose")
    with tapster(tmp_path, *flags) as server:
        path, body = call("llamacpp", f"Xylophone. {sentence('unsent', 30)}")
        assert server.client.post(f"/tapster/ahead{path}", json=body).status_code == 401
        server.client.headers["authorization"] = "Bearer key"
        ask(server, "llamacpp", "Sent.", max_tokens=1, store=False)
        tell(server, path, body)

        assert "Xylophone" not in server.client.get("/tapster/last-prompt").text

    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert files and not [file for file in files if b"Xylophone" in file.read_bytes()]
    assert sum(file.stat().st_size for file in files if "cache" in file.parts[-3:]) < 1000
