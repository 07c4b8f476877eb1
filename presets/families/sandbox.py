"""Renders templates in a process of their own, which is killed if one runs too long."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from tapster.native.errors import RequestError

_SECONDS = 10.0


class TemplateFailed(RequestError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the model's chat template failed: {cause}", "messages")


class TemplateKilled(RequestError):
    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"the model's chat template crashed or ran for over {seconds:g} s. Send a text "
            "prompt instead, or use another GGUF of this model.",
            "messages",
        )


class Sandbox:
    def __init__(self, seconds: float = _SECONDS) -> None:
        self._seconds = seconds
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, source: str, variables: dict[str, Any]) -> str:
        with self._lock:
            line = self._exchange(json.dumps([source, variables]).encode() + b"\n")
            if not line.endswith(b"\n"):
                self.close()
                raise TemplateKilled(self._seconds)
        answer = json.loads(line)
        if "error" in answer:
            raise TemplateFailed(answer["error"])
        return str(answer["text"])

    def _exchange(self, line: bytes) -> bytes:
        if self._process is None:
            command = [sys.executable, "-P", "-m", "tapster.presets.families.template_worker"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        watchdog = threading.Timer(self._seconds, process.kill)
        watchdog.start()
        try:
            process.stdin.write(line)
            process.stdin.flush()
            return process.stdout.readline()
        except OSError:
            return b""
        finally:
            watchdog.cancel()

    def close(self) -> None:
        with self._lock:
            if self._process:
                # Leaving the block closes the pipes and reaps the process.
                with suppress(OSError), self._process as process:
                    process.kill()
                self._process = None
