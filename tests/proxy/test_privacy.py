"""What one caller sends stays off the disk when it asks for that, and out of other callers' reach."""

import re
import subprocess
import sys

import httpx2
import pytest

from tests.support.prose import prose
from tests.support.server import tapster
from tests.support.site import submit


@pytest.fixture
def serve(tiny_model, tmp_path):
    return lambda *flags: tapster(tmp_path, tiny_model(), "-c", 2048, "-t", 1, *flags)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with tapster(tmp_path_factory.mktemp("data"), tiny_model(), "-c", 2048, "-t", 1) as running:
        yield running


def cached(client, prompt, **headers):
    answer = client.post("/completion", json={"prompt": prompt, "n_predict": 1}, headers=headers)
    return answer.json()["timings"]["cache_n"]


def holding(folder, text):
    """The files that have it as text, or as the tiny model's tokens."""
    forms = (text.encode(), ",".join(map(str, text.encode())).encode())
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return [file.name for file in files if any(form in file.read_bytes() for form in forms)]


def test_what_is_sent_with_store_false_is_nowhere(serve, tmp_path):
    def chat(word):
        return [{"role": "user", "content": f"{word} {prose(word, 8)}"}]

    with serve("--show-prompts") as server:
        server.post("/v1/chat/completions", messages=chat("quince"), max_tokens=1)
        server.post("/v1/chat/completions", messages=chat("marmalade"), max_tokens=1, store=False)
        server.post("/v1/responses", input=chat("bergamot"), max_output_tokens=1, store=False)
        shown = [server.client.get(f"/ui/status/prompts/{n}").status_code for n in range(3)]
        assert shown == [200, 404, 404]
        assert server.client.get("/tapster/last-prompt").status_code == 404

    assert len(holding(tmp_path, "quince")) == 1
    assert holding(tmp_path, "marmalade") == holding(tmp_path, "bergamot") == []
    assert re.search("Chats are kept in .*cache until they have been unused for 7 days", server.log)


@pytest.mark.parametrize("way", ["button", "command"])
def test_a_running_server_forgets_on_demand(serve, tmp_path, way):
    on_disk, in_memory = prose("on disk", 8), prose("in memory", 8)
    with serve() as server:
        cached(server.client, on_disk)

    with serve() as server:
        cached(server.client, in_memory)
        assert holding(tmp_path, on_disk)
        if way == "button":
            assert submit(server, "/ui/status/forget").status_code == 200
        else:
            command = [sys.executable, "-m", "tapster", "--clear-cache", "--data-dir", tmp_path]
            assert "has forgotten" in subprocess.check_output(command, text=True)
        assert not holding(tmp_path, on_disk)
        assert server.client.get("/tapster/last-prompt").status_code == 404
        assert "Cached chats" not in server.client.get("/ui/status").text

    assert not holding(tmp_path, in_memory) and "unreadable" not in server.log


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has only one loopback address")
def test_with_no_key_callers_at_different_addresses_share_nothing(server):
    prompt, transport = prose("shared", 8), httpx2.HTTPTransport(local_address="127.0.0.2")
    with httpx2.Client(base_url=server.url, transport=transport, trust_env=False) as other:
        asked = [cached(client, prompt) > 0 for client in (server.client, other) * 2]

    assert asked == [False, False, True, True]


def test_callers_behind_a_tunnel_share_nothing_and_cannot_pass_for_each_other(server):
    relayed = ("192.0.2.1", "192.0.2.2", "192.0.2.1, 192.0.2.3", "192.0.2.1")

    asked = [cached(server.client, prose("a", 8), **{"X-Forwarded-For": a}) > 0 for a in relayed]

    assert asked == [False, False, False, True]


def test_one_key_does_not_see_anothers_seed(serve, tmp_path):
    def client(key):
        return {"headers": {"Authorization": f"Bearer {key}"}}

    (config := tmp_path / "keys.toml").write_text('api_keys = ["one", "two"]')
    with serve("--config", config) as server:
        body = {"prompt": "Hello", "max_length": 1, "sampler_seed": 1234}
        server.client.post("/api/v1/generate", json=body, **client("one"))
        seeds = [
            server.client.get("/api/extra/perf", **client(key)).json() for key in ("one", "two")
        ]

    assert [perf["last_seed"] for perf in seeds] == [1234, -1]


def test_kobolds_polling_gives_out_no_reply_of_another_api(server):
    fields = {"prompt": "Hello", "max_tokens": 4, "logprobs": 1}
    own = server.post("/api/v1/generate", **fields, logit_bias={"97": 100})["results"][0]["text"]
    server.post("/v1/completions", **fields, logit_bias={"98": 100})

    assert server.post("/api/extra/generate/check")["results"][0]["text"] == own == "aaaa"
    assert server.post("/api/extra/last_logprobs")["logprobs"]["content"][0]["token"] == "a"


def test_a_tapster_in_front_of_another_keeps_its_callers_apart_there(
    serve, tmp_path, tmp_path_factory
):
    with serve() as far, tapster(tmp_path_factory.mktemp("near"), "--backend", far.url) as near:
        relayed = ("192.0.2.1", "192.0.2.2", "192.0.2.1")
        asked = [cached(near.client, prose("a", 8), **{"X-Forwarded-For": a}) > 0 for a in relayed]
        near.post("/completion", prompt=prose("private", 8), n_predict=1, store=False)

    assert asked == [False, False, True]
    assert holding(tmp_path, prose("a", 8)) and not holding(tmp_path, prose("private", 8))
