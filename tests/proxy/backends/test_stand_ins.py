import logging

import pytest

from tapster.native.errors import BackendError, RequestError, Unavailable
from tests.support.apis import APIS, ask, call
from tests.support.server import events, free_port, tapster
from tests.support.stand_in_backend import FACTS, StandIn
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SETTINGS = {
    "max_tokens": 20,
    "top_k": 0,
    "rep_pen": 1.1,
    "rep_pen_range": 0,
    "typical": 0.9,
    "seed": 0,
    "samplers": ["penalties", "temperature", "typical", "top_k"],
}
KOBOLD = {
    "max_length": 20,
    "rep_pen": 1.1,
    "rep_pen_range": 2048,
    "typical": 0.9,
    "top_p": 1,
    "sampler_order": [6, 1, 3, 5, 4, 0, 2],
}
VLLM = {"model": "far", "max_tokens": 20, "top_k": -1, "repetition_penalty": 1.1, "seed": 0}
# What each is called, what it is sent for SETTINGS, and what it cannot take.
EXPECTED = {
    "koboldcpp": ("KoboldCpp", KOBOLD | {"sampler_seed": 999_999, "rep_pen_slope": 1}, []),
    "koboldai": ("KoboldAI", KOBOLD | {"sampler_seed": 0, "rep_pen_slope": 0, "use_story": False}, []),
    "horde": ("AI Horde", KOBOLD | {"rep_pen_range": 4096}, ["seed"]),
    "vllm": ("vLLM", VLLM, ["typical_p", "samplers"]),
    "sglang": ("SGLang", VLLM, ["typical_p", "samplers"]),
    "sglang gateway": ("SGLang", VLLM, ["typical_p", "samplers"]),
    "tabbyapi": ("TabbyAPI", {"penalty_range": -1, "typical": 0.9, "temperature_last": False}, ["seed"]),
    "text-generation-webui": ("text-generation-webui", {"repetition_penalty_range": 4096, "typical_p": 0.9}, []),
    "ollama": ("ollama", {"raw": True, "num_predict": 20, "repeat_last_n": 4096, "num_ctx": 4096}, ["typical_p", "samplers"]),
    "openai": ("an OpenAI-compatible server", {"max_tokens": 20, "top_p": 1}, ["typical_p", "repeat_penalty", "samplers"]),
}  # fmt: skip


def text(answer):
    return answer["choices"][0]["text"]


@pytest.mark.parametrize("kind", FACTS)
def test_each_kind_is_recognised_and_spoken_to_in_its_own_words(front, stack, caplog, kind):
    caplog.set_level(logging.INFO)
    far = stack.enter_context(StandIn(kind, ["a\u2028b", " c\nUs", "er: d"]))
    model, (title, fields, lost) = front(far), EXPECTED[kind]

    texts = [text(model.create_completion("Hi", stop="\nUser:", **SETTINGS)) for _ in range(2)]
    reported = [
        message.split("cannot take ")[1].split(".")[0]
        for message in caplog.messages
        if "cannot take" in message
    ]
    chat = model.create_chat_completion([{"role": "user", "content": "Yo"}], max_tokens=20)

    first, last = far.bodies[0], far.bodies[-1]
    assert f"is {title}, running" in caplog.text
    assert fields.items() <= (first | first.get("options", {}) | first.get("params", {})).items()
    assert texts == ["a\u2028b c"] * 2 and reported == lost
    assert chat["choices"][0]["message"]["content"].startswith("a\u2028b c")
    assert (
        ("<|im_start|>user\nYo" in last["prompt"])
        if kind in ("koboldai", "horde")
        else last["messages"]
    )


def test_a_constraint_is_passed_on_or_refused_but_never_dropped(front, stack):
    able, unable = (stack.enter_context(StandIn(kind)) for kind in ("vllm", "openai"))

    front(able).create_completion("Hi", choice=["a", "b"], max_tokens=3)
    with pytest.raises(RequestError, match=r"choice: .*cannot enforce"):
        front(unable).create_completion("Hi", choice=["a", "b"], max_tokens=3)

    assert able.bodies[0]["structured_outputs"] == {"choice": ["a", "b"]} and not unable.bodies


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (429, Unavailable, "429: Not now"),
        (503, Unavailable, "503: Not now"),
        (400, RequestError, "400: Not now"),
        (401, BackendError, "backend_key"),
        ("stall", BackendError, "silent for 1 s"),
        ("cut", BackendError, "before the reply had ended"),
        ("garbage", BackendError, "of no use"),
        ("error", BackendError, "Out of memory"),
    ],
)
def test_a_fault_is_named_and_only_one_before_the_first_token_moves_the_request(
    front, stack, fault, error, cause
):
    bad, good = (stack.enter_context(StandIn(pieces=pieces)) for pieces in (["Bad"], ["Good"]))
    bad.fault = fault

    def both():
        return text(front(bad, good, backend_timeout=1).create_completion("Hi", max_tokens=5))

    with pytest.raises(error, match=cause):
        front(bad, backend_timeout=1).create_completion("Hi", max_tokens=5)
    if isinstance(fault, str):
        with pytest.raises(error, match=cause):
            both()
        assert not good.bodies
        bad.pieces = []
    if fault != 400:
        assert both() == "Good"


@pytest.mark.parametrize(
    ("kind", "stopper"),
    [("vllm", None), ("koboldcpp", "/api/extra/abort"), ("horde", "/status/job")],
)
def test_leaving_a_stream_stops_the_backend(front, stack, kind, stopper):
    far = stack.enter_context(StandIn(kind))
    far.fault = "stall"

    stream = front(far).create_completion("Hi", max_tokens=20, stream=True)
    until(lambda: far.bodies)
    del stream

    until(lambda: far.asked[-1][1].endswith(stopper) if stopper else far.hung_up.is_set(), 20)
    assert far.asked[-1][2].get("genkey") == far.bodies[0].get("genkey")


def chat_of(name, turns, card="The card that every chat has."):
    lines = [f"{card} Line {n}." for n in range(20)]
    return "\n".join(
        [*lines, *(f"{name} said something of some length, number {n}." for n in turns)]
    )


def test_chats_spread_and_then_stay_while_their_top_and_oldest_lines_change(front, stack):
    fleet = [stack.enter_context(StandIn(pieces=[name])) for name in "ABC"]
    model = front(*fleet)

    def homes(names, *turns, **card):
        return "".join(
            text(model.create_completion(chat_of(n, range(*turns), **card), max_tokens=5))
            for n in names
        )

    assert homes("xyz", 6) == "ABC"
    for step in range(1, 12):
        assert (
            homes("zxy", 2 * step, 6 + 3 * step, card=f"Another speaker's card, number {step}.")
            == "CAB"
        )


def test_a_backend_that_is_down_is_skipped_and_tried_again_later(front, stack):
    up, down = stack.enter_context(StandIn(pieces=["Up"])), StandIn()
    down.server_close()
    model = front(down, up)

    assert text(model.create_completion("Hi", max_tokens=5)) == "Up"
    stack.enter_context(StandIn(pieces=["Back"], port=down.server_port))
    until(lambda: text(model.create_completion("Hi", max_tokens=5)) == "Back", 30)


def test_a_proxy_starts_before_its_backend_loads_no_engine_and_keeps_keys_apart(tmp_path, stack):
    port, no_library = free_port(), {"LLAMA_CPP_LIB_PATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    flags = ("--backend", f"127.0.0.1:{port}/api/", "--backend-key", "theirs", "--api-key", "ours")
    server = stack.enter_context(tapster(tmp_path, *flags, env=no_library))
    server.client.headers["Authorization"] = "Bearer ours"

    refused = server.client.post("/v1/completions", json={"prompt": "Hi"})
    assert refused.status_code == 503 and "cannot be reached" in refused.text
    far = stack.enter_context(StandIn("koboldcpp", port=port))
    elsewhere = {"backend": "http://127.0.0.1:9", "api_server": "http://127.0.0.1:9"}
    for api in APIS:
        assert ask(server, api, "Hi", stream=True, **elsewhere).text == "Hello there"
    assert far.headers["authorization"] == "Bearer theirs" and "ours" not in str(far.asked)
    assert not server.engines() and "theirs" not in server.log

    answer = ask(server, "kobold", "old " * 3000 + "new", memory="Kept. ", max_length=48)
    sent = far.bodies[-1]["prompt"]
    assert sent.startswith("Kept. ") and sent.endswith("new") and 1990 <= len(sent.split()) <= 2000
    assert answer.last["truncated_tokens"] == 3002 - len(sent.split())

    far.fault = "cut"
    for api in APIS:
        path, body = call(api, "Hi", stream=True)
        with server.client.stream("POST", path, json=body) as response:
            assert "before the reply had ended" in str(list(events(response))[-1])


def test_keys_that_only_a_local_model_takes_are_named(front, stack, caplog):
    far = stack.enter_context(StandIn("vllm", ["a"]))

    front(far, ctx_size=512, rope_scale=2, hf_tokenizer_config_path="t.json", parallel=4)

    assert "no effect on a backend: hf_tokenizer_config_path, parallel, rope_scale." in caplog.text
