import json
import math
from pathlib import Path

import pytest

from tests.support.apis import APIS, ask, call
from tests.support.server import events

RECORDED = Path(__file__).with_name("sillytavern_requests")
ENDLESS = {"ignore_eos": True}


def message_of(api, response):
    body = response.json()
    return body["detail"]["msg"] if api == "kobold" else body["error"]["message"]


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.json")), ids=lambda path: path.stem)
def test_what_sillytavern_sends_is_taken_with_no_warning(server, path):
    for step in (step for steps in json.loads(path.read_text()).values() for step in steps):
        response = server.client.request(step["method"], step["path"], json=step["body"])
        assert response.status_code == 200, response.text

    assert "does not support" not in server.log


@pytest.mark.parametrize(
    "path",
    [
        "/v1/models",
        "/v1/models/",
        "/models",
        "/v1/v1/models",
        "//v1/models",
        "/v1/props",
        "/api/v1/model",
        "/api/latest/model",
        "/v1/model",
        "/api/api/v1/model",
    ],
)
def test_an_address_works_however_it_was_pasted(server, path):
    assert '"tiny"' in server.client.get(server.url + path).text


def test_kobold_describes_the_server(server):
    def get(path):
        return server.client.get(path).json()

    answer = ask(server, "kobold", "abc", max_length=5, sampler_seed=7, **ENDLESS)

    assert get("/api/v1/info/version") == {"result": "1.2.5"}
    assert get("/api/extra/version")["result"] == "KoboldCpp"
    assert get("/api/extra/version")["protected"] is False
    assert get("/api/v1/config/max_context_length") == {"value": 512}
    assert get("/api/extra/true_max_context_length") == {"value": 512}
    assert get("/api/v1/config/max_length") == {"value": 512}
    perf = get("/api/extra/perf")
    assert (perf["last_token_count"], perf["last_seed"], perf["stop_reason"]) == (5, 7, 0)
    assert (perf["idle"], perf["queue"]) == (1, 0)
    assert perf["last_eval"] == answer.timings["predicted_per_token_ms"] > 0
    assert server.post("/api/extra/tokencount", prompt="ab") == {"value": 2, "ids": [97, 98]}


def test_only_openai_streams_end_with_done(server):
    def raw(api):
        path, body = call(api, "abc", stream=True, max_tokens=2)
        return server.client.post(path, json=body).text

    assert raw("kobold").startswith('event: message\ndata: {"token"')
    assert [raw(api).endswith("data: [DONE]\n\n") for api in APIS] == [False, False, True, True]


def test_tokens_go_there_and_back(server):
    text = "é<|im_end|>"

    assert server.post("/tokenize", content=text) == {"tokens": [195, 169, 257]}
    assert len(server.post("/tokenize", content=text, parse_special=False)["tokens"]) == 12
    assert server.post("/detokenize", tokens=[195, 169, 257]) == {"content": text}
    assert server.post("/tokenize", content="aé", with_pieces=True)["tokens"][:2] == [
        {"id": 97, "piece": "a"},
        {"id": 195, "piece": [195]},
    ]
    assert server.client.post("/detokenize", json={"tokens": [258]}).status_code == 400


def test_props_gives_the_template_and_the_context(server):
    props = server.client.get("/props").json()

    assert "<|im_start|>" in props["chat_template"]
    assert props["default_generation_settings"]["n_ctx"] == 512
    assert props["default_generation_settings"]["params"]["top_k"] == 40


def test_token_arrays_and_text_are_the_same_prompt(server):
    def complete(prompt):
        return server.post(
            "/completion", prompt=prompt, n_predict=8, temperature=0, return_tokens=True
        )

    answers = [
        complete(prompt) for prompt in ("abcd", [97, 98, 99, 100], [97, "bc", 100], ["abcd"])
    ]

    assert len({tuple(answer["tokens"]) for answer in answers}) == 1
    assert answers[0]["tokens"]


def test_timings_and_progress_tell_what_the_cache_did(server):
    prompt = "The ferry leaves at ten. " * 8

    def complete(text, **fields):
        return server.post("/completion", prompt=text, n_predict=6, **ENDLESS, **fields)["timings"]

    cold, longer = complete(prompt), complete(prompt + "\0More.")
    body = {"prompt": prompt, "n_predict": 1, "stream": True, "return_progress": True}
    with server.client.stream("POST", "/completion", json=body) as response:
        progress = [e["prompt_progress"] for e in events(response) if "prompt_progress" in e]

    assert cold["prompt_n"] + cold["cache_n"] == 200
    assert (longer["cache_n"], longer["cache_exact_n"], longer["prompt_n"]) == (200, 200, 6)
    assert cold["prompt_per_second"] == pytest.approx(1000 * cold["prompt_n"] / cold["prompt_ms"])
    assert cold["predicted_per_token_ms"] == pytest.approx(cold["predicted_ms"] / 5)
    assert [(p["cache"], p["processed"], p["total"]) for p in progress] == [
        (199, 199, 200),
        (199, 200, 200),
    ]
    assert complete(prompt, cache_prompt=False)["cache_n"] == 0
    assert complete(prompt, reload_ctx=True)["cache_n"] == 0


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_every_api_splices_and_reports_it(server, api, stream):
    history = " ".join(f"{api}{stream}{number * 7919}" for number in range(40))[:380]
    fields = {"stream": stream, "max_tokens": 1}
    ask(server, api, "Card. " + history, **fields)

    refused = ask(server, api, "Lore! " + history, **fields).timings
    spliced = ask(server, api, "Note? " + history, **fields, cache_mode="splice").timings

    assert refused["no_splice_reason"] == "the request has temperature 0"
    assert spliced["cache_moved_n"] > 250 and spliced["no_splice_reason"] is None
    assert f"{spliced['cache_moved_n']} moved, {spliced['prompt_n']} read" in server.log
    assert "No text was moved, as the request has temperature 0." in server.log


def test_a_seed_repeats_its_text(server):
    fields = {"seed": 42, "temperature": 1, "xtc_probability": 0.5, "max_tokens": 40, **ENDLESS}

    texts = {ask(server, "llamacpp", "Once upon a time", **fields).text for _ in range(3)}

    assert len(texts) == 1
    assert ask(server, "llamacpp", "Once upon a time", **fields | {"seed": 43}).text not in texts


def test_every_route_gives_the_same_probabilities(server):
    fields = {"max_tokens": 2, "logprobs": 3, **ENDLESS}

    native = ask(server, "llamacpp", "abc", **fields).last["completion_probabilities"]
    kobold = ask(server, "kobold", "abc", **fields).last["results"][0]["logprobs"]["content"]
    text = ask(server, "text", "abc", **fields).last["choices"][0]["logprobs"]

    logprobs = [entry["logprob"] for entry in native]
    assert [entry["logprob"] for entry in kobold] == pytest.approx(logprobs, abs=1e-3)
    assert text["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)
    assert native[0]["top_logprobs"][0]["id"] == native[0]["id"]
    assert 0 < sum(math.exp(other["logprob"]) for other in native[0]["top_logprobs"]) < 1


def test_kobold_overflow_keeps_memory_and_the_newest_text(server):
    memory, story = "Code word: heron. ", "".join(f"{number:04} " for number in range(180))

    cut = ask(
        server, "kobold", story, memory=memory, max_length=100, cache_mode="splice", **ENDLESS
    )
    same = ask(
        server, "kobold", memory + story[-394:], max_length=100, cache_mode="splice", **ENDLESS
    )
    smaller = ask(
        server, "kobold", story, max_length=20, max_context_length=200, cache_mode="splice"
    )

    assert (cut.last["truncated"], cut.last["truncated_tokens"]) == (True, 506)
    assert (same.last["truncated"], same.timings["prompt_n"], same.text) == (False, 1, cut.text)
    assert smaller.last["results"][0]["prompt_tokens"] == 180
    assert "The oldest 506 tokens were cut" in server.log


def test_chat_overflow_keeps_the_system_text_and_the_last_turn(server):
    system = {"role": "system", "content": "Code word: heron."}
    last = {"role": "user", "content": "Well?"}
    history = [{"role": ("user", "assistant")[n % 2], "content": f"{n:02}" * 30} for n in range(12)]

    cut = server.post("/v1/chat/completions", messages=[system, *history, last], max_tokens=100)
    same = server.post("/v1/chat/completions", messages=[system, *history[-5:], last], max_tokens=1)

    assert cut["truncated"] and not same["truncated"]
    assert cut["usage"]["prompt_tokens"] == same["usage"]["prompt_tokens"]
    assert same["timings"]["prompt_n"] == 1


@pytest.mark.parametrize("api", APIS)
def test_what_cannot_fit_is_refused_with_both_sizes_before_any_stream(server, api):
    path, body = call(
        api, "x" * 900, stream=True, **({"memory": "y" * 900} if api == "kobold" else {})
    )

    response = server.client.post(path, json=body)

    assert response.status_code == 400
    assert " has 9" in message_of(api, response) and "512" in message_of(api, response)


def test_a_reply_that_reaches_the_contexts_end_finishes_with_length(server):
    answer = ask(server, "text", "x" * 500, max_tokens=100, **ENDLESS)

    assert (answer.finish, answer.timings["predicted_n"]) == ("length", 12)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "hot"),
        ("temperature", -1),
        ("top_p", 1.5),
        ("top_k", 2**40),
        ("rep_pen", 0),
        ("max_length", True),
        ("mirostat", 3),
        ("stop", [1]),
        ("logit_bias", {"5": "much"}),
        ("sampler_order", [9]),
        ("cache_mode", "fast"),
        ("grammar", "root ::= x"),
        ("images", ["AAAA"]),
        ("n", 0),
    ],
)
def test_a_bad_field_is_named_in_the_callers_dialect(server, api, name, value):
    path, body = call(api, "abc", stream=True, **{name: value})

    response = server.client.post(path, json=body)

    assert response.status_code == 400
    assert message_of(api, response).startswith(f"{name}: ")


@pytest.mark.parametrize(
    ("raw", "status", "said"),
    [
        (b'{"prompt": ', 400, "not valid JSON"),
        (b"\xff\xff\xff\xff", 400, "not valid JSON"),
        (b"[1]", 400, "must be a JSON object"),
        (b"[" * 100_000, 400, "nested too deeply"),
        (b"", 400, "prompt: is required"),
        (b'{"prompt": "a", "min_p": NaN}', 400, "min_p: "),
        (b'{"prompt": [97, 99999]}', 400, "prompt: token 99999"),
        (b'{"prompt": "a", "echo": true}', 400, "echo: "),
        (b" " * (17 * 2**20), 413, "16 MiB"),
        (b'\xef\xbb\xbf{"prompt": "half \\ud83e", "n_predict": 1}', 200, "half ?"),
    ],
    ids=range(10),
)
def test_a_bad_body_gets_its_cause(server, raw, status, said):
    response = server.client.post("/completion", content=raw)

    assert (response.status_code, said in response.text) == (status, True)


def test_what_tapster_lacks_is_said(server):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]

    assert server.client.post("/v1/embeddings", json={"input": "a"}).status_code == 501
    assert (
        "sent inline" in server.client.post("/v1/chat/completions", json={"messages": picture}).text
    )
    assert server.client.get("/api/v1/story").json()["detail"]["type"] == "not_found"


def test_a_field_that_frontends_always_send_is_warned_about_once(server):
    for _ in range(2):
        ask(server, "text", "abc", max_tokens=1, guidance_scale=1.5)

    assert server.log.count("guidance_scale") == 1
