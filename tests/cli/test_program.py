"""How Tapster behaves when it is started by a double click. `bench.program` tries a real build."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest

from tapster.cli.listening import open_port
from tapster.proxy.config import Config
from tests.support.server import ServerProcess, no_downloads
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_it_opens_the_page_and_a_second_start_hands_over_what_was_dropped_on_it(
    tiny_model, tmp_path, monkeypatch
):
    note = f"import sys, webbrowser; webbrowser.open = lambda url: print(url, file=open({str(tmp_path / 'opened')!r}, 'a'), flush=True)"
    (tmp_path / "sitecustomize.py").write_text(note, "utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    program = [sys.executable, "-m", "tapster.cli.program", "--data-dir", tmp_path, *no_downloads()]
    launcher = tmp_path / "story.kcpps"
    launcher.write_text(json.dumps({"model_param": str(tiny_model()), "contextsize": 768}))

    def start_again(*dropped):
        subprocess.run([*map(str, [*program, *dropped])], stdin=subprocess.DEVNULL, timeout=60)
        return (tmp_path / "opened").read_text().split()[-1]

    with ServerProcess([*program, "-t", 1], tmp_path, health="/v1/models") as server:
        until((tmp_path / "opened").exists)
        assert (tmp_path / "opened").read_text().strip() == f"{server.url}/ui/models"
        assert start_again() == f"{server.url}/" and not server.engines()

        assert start_again(launcher) == f"{server.url}/ui/models"
        assert server.client.get("/api/extra/true_max_context_length").json() == {"value": 768}
        start_again(tiny_model(layers=1))
        assert server.client.get("/api/v1/model").json() == {"result": "llama-1"}

        launcher.write_text("{")
        told = Path(url2pathname(urlsplit(start_again(launcher)).path)).read_text("utf-8-sig")
        assert "story.kcpps is not a usable KoboldCpp file" in told

    (tmp_path / "cut.gguf").write_bytes(tiny_model().read_bytes()[:200_000])
    with ServerProcess([*program, tmp_path / "cut.gguf"], tmp_path, health="/v1/models") as server:
        assert "download it again" in server.client.get("/ui/models").text


def test_it_takes_another_port_if_its_own_is_taken(caplog):
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = other.getsockname()[1]
        with open_port(Config(port=taken), may_move=True) as own:
            assert own.getsockname()[1] > taken and f"has port {taken}" in caplog.text
