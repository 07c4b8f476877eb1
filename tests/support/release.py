"""llama.cpp built and packed as its release workflow does it, and a server on loopback for it."""

import hashlib
import io
import platform
import shutil
import ssl
import sys
import tarfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import tomlkit

from tapster.native import pinned
from tapster.proxy.builds.machine import this_machine
from tapster.proxy.builds.source import compile_in
from tapster.proxy.builds.store import default_folder
from tests.support import quick_suite
from tests.support.llama_source import llama_library
from tests.support.work_folder import made_once

RELEASE_OPTIONS = "-DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF"
X64_OPTIONS = " ".join(
    f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "F16C", "FMA", "BMI2")
)


def release_build(*, all_variants: bool = False) -> Path:
    """Built once. The workflow's every CPU variant takes three times as long as one for AVX2."""

    def build(folder: Path) -> None:
        work = default_folder() / f"{folder.name}-work"
        if all_variants:
            binaries = compile_in(work, f"{RELEASE_OPTIONS} -DGGML_CPU_ALL_VARIANTS=ON")
        else:
            # Only ggml differs from the tests' own build, and it runs only tiny models.
            cpu = X64_OPTIONS if platform.machine() == "x86_64" else ""
            binaries = compile_in(
                work, f"{RELEASE_OPTIONS} {cpu} -DCMAKE_CXX_FLAGS_RELEASE=-O0", "ggml"
            )
            for file in llama_library().folder.glob("*llama.*"):
                shutil.copy(file, binaries, follow_symlinks=False)
        shutil.copytree(binaries, folder, symlinks=True)
        shutil.rmtree(work)

    if sys.platform == "win32":
        # The tests' own build is made in that way already.
        return llama_library().folder
    quick_suite.refuse("a compiler")
    return made_once(f"llama-{pinned.RELEASE}-{'all' if all_variants else 'one'}", build)


def packed(folder: Path) -> bytes:
    """A zip on Windows, and elsewhere a tar with one folder."""
    archive = io.BytesIO()
    if sys.platform == "win32":
        with zipfile.ZipFile(archive, "w") as files:
            for file in folder.iterdir():
                files.write(file, file.name)
    else:
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as files:
            files.add(folder, f"llama-{pinned.RELEASE}")
    return archive.getvalue()


def archive_name(stem: str, data: bytes) -> str:
    return f"{stem}.{'zip' if data[:2] == b'PK' else 'tar.gz'}"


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
        # A proxy is asked for a whole address.
        self.path = urlsplit(self.path).path
        if not self.path.startswith("/files/"):
            # As on GitHub, the file itself lies elsewhere.
            self._head(302, {"Location": f"/files{self.path}", "Content-Length": 0})
            return
        name = self.path.removeprefix("/files/")
        first, last = map(int, asked[len("bytes=") :].split("-"))
        start, stop = (first, last + 1) if mirror.takes_ranges else (0, None)
        mirror.requests.append((name, start))
        data = mirror.files.get(name)
        if data is None or start >= len(data):
            self._head(404 if data is None else 416, {"Content-Length": 0})
            return
        part = data[start:stop]
        place = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}
        self._head(206 if stop else 200, {"Content-Length": len(part), **(place if stop else {})})
        with suppress(ConnectionError):
            self.wfile.write(part[: mirror.cuts.pop(0) if mirror.cuts else None])

    def _head(self, status: int, headers: dict) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


class Mirror(ThreadingHTTPServer):
    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files: dict[str, bytes] = {}
        self.requests: list[tuple[str, int]] = []
        # The next answers break off after this many bytes each.
        self.cuts: list[int] = []
        self.takes_ranges = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()
