"""llama.cpp built and packed as its release workflow does it, and a server on loopback for it."""

import hashlib
import platform
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import tomlkit

from tapster.native import pinned
from tapster.proxy.builds.machine import this_machine
from tapster.proxy.builds.store import BuildStore, default_folder
from tests.support.llama_source import WORK_DIR


def release_archive(*, all_variants: bool = False) -> Path:
    """Built once. The workflow's every CPU variant takes three times as long as one for AVX2."""
    folder = WORK_DIR / f"release-{pinned.RELEASE}-{'all' if all_variants else 'one'}"
    archive = folder / f"llama-{pinned.RELEASE}-bin.tar.gz"
    if not archive.exists():
        options = f"-DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DGGML_CPU_ALL_VARIANTS={'ON' if all_variants else 'OFF'}"
        if not all_variants:
            # The tests run only tiny models on it, and optimising doubles the time to compile.
            options += " -DLLAMA_BUILD_MTMD=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0"
        if not all_variants and platform.machine() == "x86_64":
            options += "".join(
                f" -DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "F16C", "FMA", "BMI2")
            )
        binaries = BuildStore(default_folder()).compiled(options)
        folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archive.with_suffix(".partial"), "w:gz") as packed:
            packed.add(binaries, f"llama-{pinned.RELEASE}")
        archive.with_suffix(".partial").rename(archive)
    return archive


def listing(name: str, data: bytes) -> dict:
    """An archive as releases.toml lists it."""
    return {
        "file": name,
        "megabytes": len(data) // 10**6 + 1,
        "sha256": hashlib.sha256(data).hexdigest(),
    }


def write_table(path: Path, name: str, data: bytes) -> None:
    """Makes an installed Tapster's table of builds list this one archive."""
    machine = this_machine()
    build = {
        "name": "test-cpu",
        "system": machine.system,
        "processor": machine.processor,
        "backend": "cpu",
    }
    path.write_text(tomlkit.dumps({"builds": [build | {"archives": [listing(name, data)]}]}))


class _Handler(BaseHTTPRequestHandler):
    server: "Mirror"

    def do_GET(self) -> None:
        mirror, asked = self.server, self.headers.get("Range")
        if not self.path.startswith("/files/"):
            # As on GitHub, the file itself lies elsewhere.
            self._head(302, {"Location": f"/files{self.path}", "Content-Length": 0})
            return
        name = self.path.removeprefix("/files/")
        start = int(asked[len("bytes=") : -1]) if asked and mirror.takes_ranges else 0
        mirror.requests.append((name, start))
        data = mirror.files.get(name)
        if data is None or start >= len(data):
            self._head(404 if data is None else 416, {"Content-Length": 0})
            return
        self._head(206 if start else 200, {"Content-Length": len(data) - start})
        with suppress(ConnectionError):
            self.wfile.write(data[start:][: mirror.cuts.pop(0) if mirror.cuts else None])

    def _head(self, status: int, headers: dict) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


class Mirror(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files: dict[str, bytes] = {}
        self.requests: list[tuple[str, int]] = []
        # The next answers break off after this many bytes each.
        self.cuts: list[int] = []
        self.takes_ranges = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()
