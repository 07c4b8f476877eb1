"""The real `tapster` command, in a process of its own on a free loopback port."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import httpx2
import psutil

from tests.support.llama_source import llama_library
from tests.support.models import one_layer_model
from tests.support.waiting import until

START_SECONDS = 300
# So that counts of tokens do not depend on the machine's speed.
COUNTING_FLAGS = ("--cache-noticed-seconds", 0)
# The tests add to these. The benchmarks time the default settings.
common_flags: list[Any] = []
# It reaches every process on that console, as the key does.
_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def no_downloads() -> tuple[str, str]:
    """Should the build fail its trial, no test may go looking for another."""
    return "--llama-mirror", f"http://127.0.0.1:{free_port()}"


def events(response: httpx2.Response) -> Iterator[Any]:
    """The JSON of each server-sent event."""
    response.raise_for_status()
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))


class ServerProcess:
    """Any server that takes --port."""

    def __init__(
        self,
        command: list[Any],
        folder: Path,
        env: dict[str, str] | None = None,
        port: int | None = None,
        health: str = "/health",
    ) -> None:
        self.port, self.health = port or free_port(), health
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx2.Client(base_url=self.url, timeout=600, trust_env=False)
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / f"server-{self.port}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, command), "--port", str(self.port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                # A console of its own, so that Ctrl-C can be pressed there.
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )

    @property
    def log(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def wait_for(self, status: int = 200) -> Self:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if self.client.get(self.health).status_code == status:
                    return self
            except httpx2.TransportError:
                pass
            time.sleep(0.05)
        self.stop()
        raise RuntimeError(f"The server did not start:\n{self.log[-3000:]}")

    def engines(self) -> list[psutil.Process]:
        found = []
        for child in psutil.Process(self.process.pid).children():
            # Under Wine, asking about a process that is ending is an OSError.
            with suppress(psutil.Error, OSError):
                found += [child] if "tapster.native.process.worker" in child.cmdline() else []
        return found

    def post(self, path: str, **body: Any) -> Any:
        response = self.client.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def interrupt(self) -> None:
        if sys.platform != "win32":
            self.process.send_signal(signal.SIGINT)
        elif self.process.poll() is None:
            subprocess.run([sys.executable, "-S", "-c", _PRESS_CTRL_C, str(self.process.pid)])

    def stop(self) -> int:
        self.client.close()
        (self.interrupt if sys.platform == "win32" else self.process.terminate)()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self) -> Self:
        return self.wait_for()

    def __exit__(self, *exception: object) -> None:
        self.stop()


def one_word_tapster(folder: Path, *flags: Any) -> ServerProcess:
    """A quick one, whose every reply is the same."""
    (folder / "characters").mkdir()
    (folder / "characters/default.toml").write_text('[sampling]\nlogit_bias = [[" river", 1e4]]')
    return tapster(folder, one_layer_model(), "-c", 2048, "-t", 1, *flags)


def idle_tokens(server: ServerProcess) -> int:
    (count,) = re.findall(r"(?m)^tapster_idle_tokens\S* (\S+)", server.client.get("/metrics").text)
    return round(float(count))


def until_quiet(server: ServerProcess) -> None:
    (engine,) = server.engines()
    until(lambda: engine.cpu_percent(0.3) < 5)


@contextmanager
def reading_ahead(server: ServerProcess) -> Iterator[None]:
    """Ends once the engine has evaluated something in idle time, and has fallen quiet."""
    before = idle_tokens(server)
    yield
    until(lambda: idle_tokens(server) > before)
    until_quiet(server)


def tapster(
    folder: Path, *flags: Any, env: dict[str, str] | None = None, port: int | None = None
) -> ServerProcess:
    llama_library()
    command = [sys.executable, "-m", "tapster", "--data-dir", folder, *no_downloads()]
    return ServerProcess([*command, *common_flags, *flags], folder, env, port)
