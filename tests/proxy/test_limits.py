"""Each limit is refused by name, by a server that has little memory and CPU time to spend."""

import json
import socket
from contextlib import ExitStack

import psutil
import pytest

from tapster.proxy.serving.service import MOST_OPEN_REQUESTS
from tests.support.apis import ask
from tests.support.server import tapster
from tests.support.waiting import until

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
PAST_A_LIMIT = {
    "16 MiB": lambda: {"prompt": "x" * 2**24},
    "100 levels": lambda: {"prompt": "a", "x": json.loads("[" * 101 + "]" * 101)},
    "2048 prompts": lambda: {"prompt": ["a"] * 1_000_000},
    "limit of 128": lambda: {"prompt": "a", "n": 10**9},
    "8192 replies": lambda: {"prompt": ["a"] * 2048, "n": 128},
    "1024 items": lambda: {"prompt": "a", "stop": ["a"] * 1_000_000},
    "16384 items": lambda: {"prompt": "a", "banned_strings": ["ab"] * 1_000_000},
    "262144 items": lambda: {"prompt": "a", "logit_bias": [[1, 1]] * 262_145},
    "1,048,576 characters": lambda: {"prompt": "a", "grammar": 'root ::= "' + "a" * 2**20 + '"'},
    "tools: Tuple should have at most 1024": lambda: (
        CHAT | {"tools": [{"function": {"name": f"f{n}"}} for n in range(1025)]}
    ),
    "no room for a reply": lambda: {"prompt": "<|im_start|>" * 200_000},
}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with tapster(tmp_path_factory.mktemp("data"), "-m", tiny_model(), "-t", 1, "-np", 1) as running:
        if hasattr(psutil, "RLIMIT_DATA"):
            for process in (psutil.Process(running.process.pid), *running.engines()):
                process.rlimit(psutil.RLIMIT_DATA, (2**31, 2**31))
                process.rlimit(psutil.RLIMIT_CPU, (90, 90))
        yield running
        assert "engine stopped" not in running.log


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_past_a_limit_comes_a_refusal_that_names_it(server, limit):
    body = PAST_A_LIMIT[limit]()

    answer = server.client.post(
        "/v1/chat/completions" if "messages" in body else "/v1/completions", json=body
    )

    assert answer.status_code in (400, 413) and limit in answer.text, answer.text[:300]


def test_a_full_queue_answers_503_and_empties_when_its_callers_leave(server):
    body = json.dumps({"prompt": "Go", "ignore_eos": True, "cache_mode": "off"})
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    )

    def open_requests(count):
        return f"\ntapster_open_requests {count}.0" in server.client.get("/metrics").text

    server.engines()[0].suspend()
    try:
        with ExitStack() as lines:
            for _ in range(MOST_OPEN_REQUESTS):
                lines.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(
                    (head + body).encode()
                )
            until(lambda: open_requests(MOST_OPEN_REQUESTS))
            answer = server.client.post("/api/v1/generate", json={"prompt": "Hi"})
    finally:
        server.engines()[0].resume()

    assert answer.status_code == 503 and f"limit of {MOST_OPEN_REQUESTS}" in answer.text
    until(lambda: open_requests(0))
    ask(server, "text", "Hello", max_tokens=1, ignore_eos=True)
    metrics = server.client.get("/metrics").text
    assert "tapster_first_token_seconds_count" in metrics and 'origin="evaluated"' in metrics
