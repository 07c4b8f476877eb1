import socket
import threading

import pytest

from tapster.cli.main import main
from tapster.proxy.models.local import STARTER_MODEL
from tests.support import stand_in_hub
from tests.support.apis import ask
from tests.support.server import tapster

CONNECT_CALLS = ("/v1/models", "/models/", "/props", "/api/v1/model", "/health")
STORY = "The ferry leaves at ten, and the river is high. " * 8


@pytest.fixture
def hub():
    running = stand_in_hub.StandInHub()
    yield running
    running.stop()


def test_with_no_model_named_the_starter_is_fetched_while_callers_are_told_to_wait(
    hub, tiny_model, tmp_path, monkeypatch
):
    hub.repos[STARTER_MODEL] = {"starter-Q8_0.gguf": tiny_model().read_bytes()}
    may_answer, process = threading.Event(), hub.finish_request
    monkeypatch.setattr(hub, "finish_request", lambda *call: may_answer.wait(60) and process(*call))
    server = tapster(tmp_path, env=hub.environment(tmp_path / "hub")).wait_for(503)

    loading = [server.client.get(path) for path in CONNECT_CALLS]
    may_answer.set()

    with server:
        assert {(r.status_code, "still loading" in r.text) for r in loading} == {(503, True)}
        assert {server.client.get(path).status_code for path in CONNECT_CALLS} == {200}
    assert "only a starter" in server.log and "--model" in server.log
    assert f"{server.url}/v1\n" in server.log and f"{server.url}/api\n" in server.log


@pytest.mark.slow
def test_a_chat_keeps_its_cache_over_a_restart_until_the_cache_is_cleared(tiny_model, tmp_path):
    def evaluated(*flags):
        with tapster(tmp_path, "--model", tiny_model(), *flags) as server:
            server.client.headers["X-API-Key"] = "other"
            count = ask(server, "text", STORY, max_tokens=1).timings["prompt_n"]
            assert server.stop() == 0
            return count

    assert [evaluated(), evaluated(), evaluated("--api-key", "other")] == [384, 1, 384]
    assert main(["--data-dir", str(tmp_path), "--clear-cache"]) == 0
    assert evaluated() == 384


@pytest.mark.parametrize(("flag", "heals"), [("--heal", True), ("--no-heal", False)])
@pytest.mark.slow
def test_idle_time_heals_unless_switched_off(tiny_model, tmp_path, flag, heals):
    story = " ".join(str(number * 7919) for number in range(90))
    with tapster(
        tmp_path, "--model", tiny_model(), "--cache-mode", "splice", "-t", 1, flag
    ) as server:
        ask(server, "text", "Card. " + story, max_tokens=1)
        moved = [ask(server, "text", "Lore! " + story, max_tokens=1).timings["cache_moved_n"]]
        while moved[-1] and len(moved) < (30 if heals else 3):
            threading.Event().wait(0.6)
            moved.append(
                ask(server, "text", "Lore! " + story, max_tokens=1).timings["cache_moved_n"]
            )

    assert moved[0] > 350
    assert (moved[-1] == 0) == heals


def failure(tmp_path, *flags, env=None):
    server = tapster(tmp_path, *flags, env=env)
    try:
        assert server.process.wait(60) == 1
    finally:
        server.stop()
    assert "Traceback" not in server.log
    return server.log


def test_a_failed_start_gives_the_remedy(tiny_model, tmp_path):
    no_library = {"LLAMA_CPP_LIB_PATH": str(tmp_path)}

    assert "no such file" in failure(tmp_path, "--model", tmp_path / "absent.gguf")
    assert "holds no llama library" in failure(tmp_path, "--model", tiny_model(), env=no_library)
    assert "set --api-key, or pass --no-api-key" in failure(tmp_path, "--host", "0.0.0.0")


def test_a_busy_port_is_named(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["--port", str(taken.getsockname()[1]), "--data-dir", str(tmp_path)]) == 1

    assert "choose another --port" in capsys.readouterr().err
