"""What a month of running brings."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress

import gguf
import numpy as np
import psutil
import pytest

from tapster.native.process.supervisor import MOST_CRASHES
from tests.support.apis import APIS, ask, call
from tests.support.server import ServerProcess, events, no_downloads, tapster
from tests.support.site import OpenChat, submit
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
STORY = "The ferry leaves at ten, and the river is high. " * 8
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def start(tiny_model, tmp_path):
    return lambda *flags: tapster(tmp_path, "-m", tiny_model(), "-t", 1, *flags)


def limited(limit, value, folder, *flags):
    script = (
        f"import resource, sys; resource.setrlimit(resource.{limit}, ({value}, {value}))\n"
        "from tapster.cli.main import main; sys.exit(main())"
    )
    return ServerProcess(
        [sys.executable, "-c", script, "--data-dir", folder, "-t", 1, *no_downloads(), *flags],
        folder,
    )


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_dead_engine_fails_its_replies_in_their_dialect_and_the_next_request_works(start):
    with start() as server:
        for api in APIS:
            path, body = call(api, "Go", stream=True, **ENDLESS)
            with server.client.stream("POST", path, json=body) as response:
                next(stream := events(response))
                server.engines()[0].kill()
                last = list(stream)[-1]
            assert "The engine stopped" in (
                last["detail"]["msg"] if api == "kobold" else last["error"]["message"]
            )
            assert ask(server, api, "Hi", max_tokens=2, ignore_eos=True).timings["predicted_n"] == 2
        assert 'tapster_replies_total{finish="error"' in server.client.get("/metrics").text


def test_a_crash_loop_stops_with_the_reason(start):
    # If a process is killed while Wine makes its console, that console keeps its pipes for good.
    least_age, first_seen = 1.5 if sys.platform == "win32" else 0, {}

    def has_given_up():
        with suppress(psutil.NoSuchProcess):
            for engine in server.engines():
                if time.monotonic() - first_seen.setdefault(engine, time.monotonic()) >= least_age:
                    engine.kill()
        time.sleep(0.05)
        return server.process.poll() is not None

    with start() as server:
        until(has_given_up)

    assert server.process.returncode == 1 and "Traceback" not in server.log
    assert f"stopped {MOST_CRASHES} times in a row" in server.log


def test_no_child_outlives_a_killed_server(start):
    with start() as server:
        ask(server, "chat", "Hi", max_tokens=1)
        children = psutil.Process(server.process.pid).children()
        path, body = call("text", "Go", stream=True, **ENDLESS)
        with server.client.stream("POST", path, json=body):
            server.process.kill()

        # On Windows, the console has a process too.
        assert len(children) == 2 + (sys.platform == "win32")
        until(lambda: all(map(is_gone, children)), 20)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_to_the_whole_group_ends_replies_with_a_reason_and_keeps_the_cache(
    start, tmp_path, name
):
    with start() as server:
        path, body = call("text", STORY, stream=True, **ENDLESS)
        with server.client.stream("POST", path, json=body) as response:
            next(stream := events(response))
            for process in (*server.engines(), server.process):
                process.send_signal(getattr(signal, name))
            assert "shutting down" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(60) == 0

    assert "Traceback" not in server.log and len(list(tmp_path.glob("cache/*.kv"))) == 1


def test_a_second_tapster_on_the_folder_serves_but_leaves_the_firsts_files_alone(start, tmp_path):
    with start() as first:
        chat = OpenChat.start(first, "pell-hartwick")
        with start() as second:
            ask(second, "text", STORY, max_tokens=1)
            assert "its own --data-dir" in submit(second, "/ui/you", user="X").text
        assert "Another Tapster is using" in second.log and not list(tmp_path.glob("cache/*.kv"))
        assert len(chat.rows) == 1


def test_a_data_folder_that_cannot_be_written_is_named_and_the_apis_work(start, tmp_path):
    (tmp_path / "file").touch()
    with start("--data-dir", tmp_path / "file/data") as server:
        assert ask(server, "chat", "Hi", max_tokens=1).finish
        assert "writable --data-dir" in server.client.get("/").text
    assert "writable --data-dir" in server.log and "Traceback" not in server.log


@posix_only
def test_a_full_disk_at_start_up_is_not_blamed_on_llama_cpp(tiny_model, tmp_path):
    server = limited("RLIMIT_FSIZE", 150_000, tmp_path, "-m", tiny_model())

    assert server.process.wait(120) == 1
    assert "Free 2 MB" in server.log and "cannot use" not in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a running process")
def test_a_disk_that_takes_no_more_is_named_and_leaves_no_half_file(start, tmp_path):
    with start() as server:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (150_000, 150_000))
        # One block of the cache is less than that.
        server.engines()[0].rlimit(psutil.RLIMIT_FSIZE, (100_000, 100_000))
        chat = OpenChat.start(server, "pell-hartwick")
        ask(server, "text", STORY * 2, max_tokens=1)
        assert "disk has space" in submit(server, f"{chat.url}/send", text="x" * 190_000).text
        assert (
            "not saved"
            in submit(server, "/ui/new-character", name="Big", description="x" * 190_000).text
        )
        assert len(chat.rows) == 1

    assert "Free some space" in server.log and server.process.returncode == 0
    assert not [file for file in tmp_path.glob("*/*") if file.suffix != ".audit"]


@posix_only
def test_too_little_memory_gives_the_remedy(tiny_model, tmp_path):
    server = limited("RLIMIT_AS", 4 * 2**30, tmp_path, "-m", tiny_model(), "-c", 2**24)
    try:
        assert server.process.wait(120) == 1
    finally:
        server.stop()

    assert (
        "too little free RAM. Lower --ctx-size" in server.log.splitlines()[-2]
        and "Traceback" not in server.log
    )


def test_logits_that_are_no_numbers_fail_the_request_with_the_cause(tiny_model, tmp_path):
    (damaged := tmp_path / "nan.gguf").write_bytes(tiny_model().read_bytes())
    reader = gguf.GGUFReader(damaged, "r+")
    next(t for t in reader.tensors if t.name == "output_norm.weight").data[:] = np.nan
    reader.data.flush()

    with tapster(tmp_path, "-m", damaged, "-t", 1) as server:
        for fields in ({}, {"echo": True, "logprobs": 1, "max_tokens": 0}):
            answer = server.client.post("/v1/completions", json={"prompt": "Hi", **fields})
            assert answer.status_code == 500 and "may be damaged" in answer.text


def test_a_client_that_stops_reading_holds_up_nobody(start):
    body = json.dumps(
        {"prompt": "Go", "stream": True, "logprobs": 250, "ignore_eos": True, "max_tokens": 1500}
    )
    with start("-np", 1) as server, socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", server.port))
        deaf.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        deaf.recv(1)

        assert ask(server, "text", "Hi", max_tokens=1).finish
        assert "Reply of 1500" in server.log
        assert server.stop() == 0
