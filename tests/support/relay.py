"""Stands between a frontend and a server, and keeps what is sent."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import httpx2

_GENERATING = ("/completion", "/v1/completions", "/v1/chat/completions")
_AHEAD = "/tapster/ahead"


@dataclass(eq=False)
class Call:
    path: str
    body: Any
    # By time.monotonic.
    arrived: float
    # Each piece of the answer, with its time.
    pieces: list[tuple[float, bytes]] = field(default_factory=list)

    @property
    def events(self) -> list[Any]:
        lines = b"".join(piece for _, piece in self.pieces).decode().splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    @property
    def timings(self) -> dict[str, Any]:
        return next(event["timings"] for event in self.events[::-1] if "timings" in event)


class Relay(ThreadingHTTPServer):
    def __init__(self, target: str, after_call: Callable[[Call], object] = lambda _: None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.calls = f"http://127.0.0.1:{self.server_port}", list[Call]()
        self.after_call = after_call
        self.client = httpx2.Client(base_url=target, timeout=600, trust_env=False)

    @property
    def asked(self) -> list[Call]:
        return [call for call in self.calls if call.path in _GENERATING]

    @property
    def told(self) -> list[Call]:
        return [call for call in self.calls if call.path.startswith(_AHEAD)]

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()
        self.client.close()


class _Handler(BaseHTTPRequestHandler):
    server: Relay
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.calls.append(call := Call(self.path, json.loads(raw or "{}"), time.monotonic()))
        headers = {name: self.headers[name] for name in ("authorization",) if name in self.headers}
        headers["content-type"] = "application/json"
        with self.server.client.stream(
            self.command, self.path, content=raw, headers=headers
        ) as answer:
            self.send_response(answer.status_code)
            self.send_header("content-type", answer.headers.get("content-type", ""))
            self.end_headers()
            for piece in answer.iter_bytes():
                call.pieces.append((time.monotonic(), piece))
                self.wfile.write(piece)
        self.server.after_call(call)

    do_GET = do_POST

    def log_message(self, *parts: object) -> None:
        pass
