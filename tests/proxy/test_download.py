"""One download, through what stands between a user and the server."""

import hashlib
import os
import socket
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
import trustme

from tapster.proxy import download as downloads
from tapster.proxy.download import DownloadFailed, RemoteFile, download, require_space
from tests.support.release import Mirror
from tests.support.server import free_port

DATA = bytes(range(256)) * 400


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    for name in [
        name
        for name in os.environ
        if name.upper().endswith(("_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(downloads, "PAUSES", (0, 0.01, 0.01))


@pytest.fixture
def mirror():
    with Mirror() as running:
        running.files["f"] = DATA
        yield running


def fetched(url, folder, sha256=hashlib.sha256(DATA).hexdigest()):  # noqa: B008
    download(RemoteFile(f"{url}/f", "f", len(DATA), sha256), folder / "f")
    return (folder / "f").read_bytes()


@pytest.mark.parametrize("sha256", [hashlib.sha256(DATA).hexdigest(), None], ids=["sum", "size"])
def test_it_outlasts_many_drops_and_takes_a_long_file_in_ranges(
    mirror, tmp_path, monkeypatch, sha256
):
    monkeypatch.setattr(downloads, "_LONGEST_RANGE", 40_000)
    mirror.cuts = [10, 0, 0, 10, 0, 0]

    assert fetched(mirror.url, tmp_path, sha256) == DATA
    assert [start for _, start in mirror.requests] == [0, 10, 10, 10, 20, 20, 20, 40_020, 80_020]


def test_a_file_that_never_ends_is_not_let_fill_the_disk(mirror, tmp_path):
    mirror.files["f"] = DATA * 50

    with pytest.raises(DownloadFailed, match="its size differs"):
        fetched(mirror.url, tmp_path, None)
    assert not list(tmp_path.iterdir())


def test_too_little_space_is_said_with_both_figures(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=3 * 10**9))

    with pytest.raises(DownloadFailed, match=r"needs 20,000 MB .* 3,000 MB are free"):
        require_space(tmp_path, 20 * 10**9, "The model")


def test_an_http_proxy_is_used(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", mirror.url)

    assert fetched(f"http://127.0.0.1:{free_port()}", tmp_path) == DATA


@contextmanager
def socks_proxy(target_port):
    """It takes every connection to the one port."""

    def relay(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            for answer in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                self.request.recv(512)
                self.request.sendall(answer)
            with socket.create_connection(("127.0.0.1", target_port)) as target:
                threading.Thread(target=relay, args=(self.request, target), daemon=True).start()
                relay(target, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"socks5://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_socks_proxy_is_used(mirror, tmp_path, monkeypatch):
    with socks_proxy(mirror.server_port) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy)

        assert fetched(f"http://127.0.0.1:{free_port()}", tmp_path) == DATA


def test_a_proxy_of_an_unknown_kind_is_named_as_the_cause(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"gopher://127.0.0.1:{free_port()}")

    with pytest.raises(DownloadFailed, match="Check the variables HTTPS_PROXY and ALL_PROXY"):
        fetched(mirror.url, tmp_path)


def test_a_certificate_is_trusted_only_once_the_machine_trusts_it(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with Mirror(tls) as mirror:
        mirror.files["f"] = DATA
        with pytest.raises(DownloadFailed, match="add its certificate to the system's"):
            fetched(mirror.url, tmp_path)

        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert fetched(mirror.url, tmp_path) == DATA
