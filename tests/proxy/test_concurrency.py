import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from tests.support.apis import APIS, ask, call, text_of
from tests.support.models import one_layer_model
from tests.support.server import events, tapster
from tests.support.waiting import until

pytestmark = pytest.mark.slow

CONTEXT = 8192
LONG = {"max_tokens": 7000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--model", one_layer_model(), "-c", CONTEXT, "-b", 32, "--threads", 1)
    with tapster(tmp_path_factory.mktemp("data"), *flags) as running:
        yield running


def perf(server):
    return server.client.get("/api/extra/perf").json()


def text_so_far(server, genkey):
    return server.post("/api/extra/generate/check", genkey=genkey)["results"][0]["text"]


@contextmanager
def hanging_up(server, path, body):
    """Sends a request, and closes the connection when the block ends."""
    raw = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(raw)}\r\n\r\n"
        connection.sendall(head.encode() + raw)
        yield connection


@contextmanager
def streaming(server, api, prompt, **fields):
    path, body = call(api, prompt, stream=True, **fields)
    with server.client.stream("POST", path, json=body) as response:
        yield events(response)


def last_log_line(server):
    until(lambda: perf(server)["idle"])
    return server.log.splitlines()[-1]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_work_at_any_stage(server, api, stream):
    def request(prompt, **fields):
        return hanging_up(
            server, *call(api, prompt, stream=stream, cache_mode="off", **LONG | fields)
        )

    with request("Tell me", genkey=f"{api} {stream}"):
        until(lambda: text_so_far(server, f"{api} {stream}"))
        with request(" word" * 8150, max_tokens=1):
            until(lambda: perf(server)["queue"] == 1)
        until(lambda: "0 read in 0.00 s. Reply of 0 (cancelled)" in server.log.splitlines()[-1])
    assert "(cancelled)" in last_log_line(server)
    assert perf(server)["last_token_count"] < 3000

    with request(" word" * 8150, max_tokens=1):
        until(lambda: not (state := perf(server))["idle"] and not state["queue"])
    assert "Reply of 0 (cancelled)" in last_log_line(server)
    assert ask(server, api, "Hello", max_tokens=2, ignore_eos=True).timings["predicted_n"] == 2


def test_one_of_four_streams_is_aborted_while_side_calls_answer(server):
    letters = dict(zip(APIS, "wxyz", strict=True))

    def stream(api):
        bias = [[letters[api], 1000]]
        fields = LONG if api == "text" else {"max_tokens": 150}
        return ask(server, api, api, stream=True, genkey=api, logit_bias=bias, **fields)

    with ThreadPoolExecutor(4) as pool:
        running = {api: pool.submit(stream, api) for api in APIS}
        until(lambda: all(text_so_far(server, api) for api in APIS))
        assert server.post("/tokenize", content="hello")["tokens"]
        assert server.client.get("/health").status_code == 200
        assert server.post("/api/extra/abort", genkey="text") == {"success": "true", "done": "true"}

    texts = {api: future.result().text for api, future in running.items()}
    aborted = texts.pop("text")
    assert set(aborted) == {"y"} and len(aborted) < 7000
    assert texts == {api: letters[api] * 150 for api in texts}
    assert text_so_far(server, "text") == aborted


def test_an_abort_with_no_genkey_stops_only_the_callers_sole_request(server):
    def abort(client):
        return client.post(server.url + "/api/extra/abort").json()["success"]

    elsewhere = httpx2.Client(transport=httpx2.HTTPTransport(local_address="127.0.0.2"))
    with elsewhere, streaming(server, "kobold", "One", **LONG) as first:
        next(first)
        assert abort(elsewhere) == "false"
        with streaming(server, "text", "Two", genkey="two", **LONG) as second:
            next(second)
            assert abort(server.client) == "false"
            server.post("/api/extra/abort", genkey="two")
            list(second)
        assert abort(server.client) == "true"
        assert list(first)[-1]["timings"]["predicted_n"] < 7000


def test_a_queued_stream_is_kept_alive(server):
    with ExitStack() as stack:
        blockers = [streaming(server, "text", f"Blocker {n}", **LONG) for n in range(8)]
        for blocker in blockers:
            stack.enter_context(blocker)
        path, body = call("kobold", "Waiting", stream=True)

        with server.client.stream("POST", path, json=body) as response:
            assert next(response.iter_lines()) == ": keep-alive"


def test_eight_chats_over_two_slots_each_get_their_own_answer(tiny_model, tmp_path):
    flags = ("-m", tiny_model(), "-c", 1024, "-np", 2, "-t", 1, "--cache-ram", 0.3)

    def converse(name):
        history, turns = f"The code word is {name}.", []
        for number in range(25):
            history += f" Turn {number} of {name}."
            turns.append((history, first_logprobs(history, "exact")))
        return turns

    def first_logprobs(prompt, mode):
        answer = ask(
            server, "llamacpp", prompt, n_probs=258, n_predict=3, cache_mode=mode, ignore_eos=True
        )
        listed = answer.last["completion_probabilities"][0]["top_logprobs"]
        return {entry["id"]: entry["logprob"] for entry in listed}

    with tapster(tmp_path, *flags) as server, ThreadPoolExecutor(8) as pool:
        for turns in list(pool.map(converse, "ABCDEFGH")):
            for prompt, logprobs in turns:
                assert logprobs == pytest.approx(first_logprobs(prompt, "off"), abs=4e-3)


def test_shutting_down_ends_a_stream_with_the_reason(tmp_path):
    with tapster(tmp_path, "-m", one_layer_model(), "-t", 1) as server:
        with streaming(server, "chat", "Hello", **LONG) as stream:
            assert text_of("chat", next(stream)) is not None
            server.interrupt()
            assert "shutting down" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(30) == 0
