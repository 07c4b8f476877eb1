"""The chat page's routes and socket, without a browser."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx2
from websockets.sync.client import ClientConnection, connect

from tests.support.server import ServerProcess


def submit(server: ServerProcess, path: str, files: Any = None, **fields: Any) -> httpx2.Response:
    return server.client.post(path, data=fields, files=files, headers={"HX-Request": "true"})


def idle_work(server: ServerProcess) -> dict[str, tuple[int, int]]:
    """For each kind that Status lists, how often it was used and how often it was done."""
    found = re.findall(
        r"<dt>([^<]+)</dt>\s*<dd>(?:right on|you asked for) (\d+) of (\d+)",
        server.client.get("/ui/status").text,
    )
    return {label: (int(used), int(done)) for label, used, done in found}


def chat_file(texts: Sequence[str]) -> bytes:
    """The character speaks last."""
    rows = [{"is_user": (len(texts) - n) % 2 == 0, "mes": text} for n, text in enumerate(texts)]
    return "\n".join(map(json.dumps, [{"chat_metadata": {}}, *rows])).encode()


class OpenChat:
    def __init__(self, server: ServerProcess, url: str) -> None:
        self.server, self.url = server, url

    @classmethod
    def start(cls, server: ServerProcess, stem: str, file: bytes | None = None) -> "OpenChat":
        path = f"/ui/characters/{stem}/{'import' if file else 'chats'}"
        answer = submit(server, path, file and {"file": ("old.jsonl", file)}, how="keep_both")
        assert answer.status_code == 204, answer.text
        return cls(server, answer.headers["hx-redirect"])

    @classmethod
    def at(cls, server: ServerProcess, address: str) -> "OpenChat":
        return cls(server, address.removeprefix(server.url))

    def do(self, action: str, **fields: Any) -> None:
        answer = submit(self.server, f"{self.url}/{action}", **fields)
        assert answer.is_success, answer.text

    @property
    def page(self) -> str:
        return self.server.client.get(self.url).raise_for_status().text

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The exported messages."""
        text = self.server.client.get(f"{self.url}/export").raise_for_status().text
        return list(map(json.loads, text.split("\n")[1:-1]))

    @property
    def last_id(self) -> str:
        return re.findall(r'<article id="m(\d+)"', self.page)[-1]

    @property
    def inspection(self) -> str:
        return self.server.client.get(f"{self.url}/messages/{self.last_id}/prompt").text

    @property
    def evaluated(self) -> int:
        return int(re.findall(r"([\d,]+) read<", self.inspection)[0].replace(",", ""))

    @contextmanager
    def socket(self) -> Iterator[ClientConnection]:
        address = f"ws://127.0.0.1:{self.server.port}{self.url}/socket"
        with connect(address, proxy=None, max_size=None, max_queue=None) as socket:
            yield socket
