"""Stand-ins for servers that the tests cannot run, written from their source and documents."""

import json
import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


def _models(owner: str, **more: Any) -> dict[str, Any]:
    return {"/v1/models": {"object": "list", "data": [{"id": "far", "owned_by": owner, **more}]}}


_KOBOLD = {
    "/api/v1/info/version": {"result": "1.2.5"},
    "/api/v1/model": {"result": "far"},
    "/api/v1/config/max_context_length": {"value": 2048},
}
FACTS: dict[str, dict[str, Any]] = {
    "koboldcpp": _KOBOLD | _models("koboldcpp"),
    "koboldai": _KOBOLD,
    "vllm": _models("vllm", max_model_len=2048),
    "sglang": _models("sglang", max_model_len=2048),
    "sglang gateway": _models("local") | {"/get_model_info": {"model_path": "far"}},
    "tabbyapi": _models("tabbyAPI")
    | {"/props": {"default_generation_settings": {"n_ctx": 2048}}, "/v1/model": {"id": "far"}},
    "text-generation-webui": _models("user") | {"/v1/internal/model/info": {"model_name": "far"}},
    "ollama": _models("library") | {"/api/version": {"version": "0.40.12"}},
    "openai": _models("somebody"),
    "horde": {"/api/v2/status/heartbeat": {"message": "OK"}},
}
_TOKENIZERS = {
    "/tokenize": "tokens",
    "/v1/token/encode": "tokens",
    "/v1/internal/encode": "tokens",
    "/api/extra/tokencount": "ids",
}


class StandIn(ThreadingHTTPServer):
    """Says `pieces`, whatever it is asked. A word is a token."""

    request_queue_size = 512

    def __init__(
        self, kind: str = "vllm", pieces: Iterable[str] = ("Hello", " there"), port: int = 0
    ) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.kind, self.pieces = kind, list(pieces)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # A status, or what goes wrong after `pieces`: "stall", "cut", "garbage" or "error".
        self.fault: int | str | None = None
        self.asked: list[tuple[str, str, dict[str, Any]]] = []
        self.fetched: list[str] = []
        self.headers: dict[str, str] = {}
        self.hung_up = threading.Event()

    @property
    def bodies(self) -> list[dict[str, Any]]:
        """Of the requests for a reply."""
        return [
            body
            for _, path, body in self.asked
            if "generate" in path or "completions" in path
            if body
        ]

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: StandIn
    disable_nagle_algorithm = True

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self, body: Any, status: int = 200) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self) -> None:
        server, facts = self.server, FACTS[self.server.kind]
        server.fetched.append(self.path)
        if self.path.endswith("/text/status/job"):
            done = server.fault != "stall"
            self._answer(
                {
                    "done": done,
                    "faulted": False,
                    "is_possible": True,
                    "generations": [{"text": "".join(server.pieces)}] * done,
                }
            )
        else:
            self._answer(
                facts.get(self.path, {"detail": "Not Found"}),
                200 if self.path in facts else 404,
            )

    def do_DELETE(self) -> None:
        self.server.asked.append(("DELETE", self.path, {}))
        self._answer({})

    def do_POST(self) -> None:
        server, path = self.server, self.path
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.asked.append(("POST", path, body))
        server.headers = {name.lower(): value for name, value in self.headers.items()}
        if path in _TOKENIZERS:
            self._answer(
                {_TOKENIZERS[path]: [1] * len(body.get("prompt", body.get("text")).split())}
            )
        elif path == "/api/extra/abort":
            self._answer({"success": "true"})
        elif isinstance(server.fault, int):
            self._answer({"error": {"message": "Not now."}}, server.fault)
        elif path == "/api/v1/generate":
            self._answer({"results": [{"text": "".join(server.pieces)}]})
        elif path.endswith("/text/async"):
            self._answer({"id": "job"}, 202)
        else:
            try:
                self._stream()
            except ConnectionError:
                # A client that leaves with bytes unread resets the connection instead of ending it.
                server.hung_up.set()

    def _frame(self, text: str, finish: str | None) -> bytes:
        if self.path == "/api/generate":
            return json.dumps({"response": text, "done": bool(finish)}).encode() + b"\n"
        if self.path.endswith("/stream"):
            event: Any = {"token": text, "finish_reason": finish or "null"}
        else:
            said = {"delta": {"content": text}} if "chat" in self.path else {"text": text}
            event = {"choices": [{"index": 0, "finish_reason": finish, **said}]}
        return f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()

    def _stream(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for piece in self.server.pieces:
            self.wfile.write(self._frame(piece, None))
        if self.server.fault == "stall":
            self.rfile.read(1)
            self.server.hung_up.set()
        endings = {
            None: self._frame("", "stop"),
            "garbage": b"data: {oops\n\n",
            "error": b'data: {"error": {"message": "Out of memory."}}\n\n',
        }
        self.wfile.write(endings.get(self.server.fault, b""))
