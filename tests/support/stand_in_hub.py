"""A Hugging Face hub on loopback that serves the files a test gives it."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import starmap
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTE = re.compile(
    r"/api/models/(?P<listed>[^/]+/[^/]+)(?P<tree>/tree/)?.*"
    r"|/(?P<repo>[^/]+/[^/]+)/resolve/[^/]+/(?P<file>.+)"
)


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo -> file name -> bytes
        self.gated = set()
        # By file name, the byte at which every answer breaks off, or falls silent.
        self.cut_at, self.stall_at = {}, {}
        self.has_tree_route = True
        self.starts = []
        self.stopped = threading.Event()
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def environment(self, home):
        """Variables that point a child process at this hub, with an empty cache and no token."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }


def _hash(data):
    return hashlib.sha1(data).hexdigest()


def _sibling(name, data):
    lfs = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 1}
    return {"rfilename": name} | ({"lfs": lfs} if name.endswith(".gguf") else {})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if words := parse_qs(urlsplit(self.path).query).get("search"):
            found = [{"id": repo} for repo in hub.repos if words[0].lower() in repo.lower()]
            return self._reply(200, json.dumps(found).encode())
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repo = route and (route["listed"] or route["repo"])
        if repo not in hub.repos:
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        files = hub.repos[repo]
        commit = _hash(repr({name: _hash(data) for name, data in files.items()}).encode())
        if route["tree"] and not hub.has_tree_route:
            return self._reply(404)
        if route["tree"]:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
                for name, data in files.items()
            ]
            return self._reply(200, json.dumps(entries).encode())
        if route["listed"]:
            info = {"id": repo, "sha": commit, "siblings": list(starmap(_sibling, files.items()))}
            return self._reply(200, json.dumps(info).encode())
        # As on the real hub, a gated repo lists its files but does not hand them over.
        if repo in hub.gated:
            return self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        if route["file"] not in files:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        return self._send_file(route["file"], files[route["file"]], commit)

    def _send_file(self, name, data, commit):
        hub, asked = self.server, re.match(r"bytes=(\d+)", self.headers.get("Range", ""))
        start = int(asked[1]) if asked else 0
        headers = {"ETag": f'"{_hash(data)}"', "X-Repo-Commit": commit}
        headers["Content-Length"] = len(data) - start
        if asked:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            hub.downloads.append(name)
            hub.starts.append(start)
        self._reply(
            206 if asked else 200, data[start : (hub.cut_at | hub.stall_at).get(name)], headers
        )
        if name in hub.stall_at and self.command == "GET":
            hub.stopped.wait()

    do_HEAD = do_GET

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            # A client that wants only the header hangs up.
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *args):
        pass
