"""Downloads one file, going on from where an earlier try stopped, and checks what came."""

import errno
import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
from filelock import FileLock

from tapster.native.errors import UNEXPLAINED, StartupError
from tapster.proxy import progress
from tapster.proxy.progress import progress_bar, reporting

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
# Between tries that bring nothing new. Together they outlast a router's restart.
PAUSES = (0, 1, 2, 4, 8, 15, 30, 30, 30)
# Hugging Face's servers refuse to send more than 50 GB in one answer.
_LONGEST_RANGE = 10**10
_PARTIAL_CONTENT, _RANGE_NOT_SATISFIABLE, _TOO_MANY_REQUESTS = 206, 416, 429


class DownloadFailed(StartupError):
    pass


class Unreachable(DownloadFailed):
    """The server does not answer, so its other files need not be tried."""


@dataclass(frozen=True)
class RemoteFile:
    url: str
    name: str
    # With a sum, it may be a rough figure.
    size: int
    sha256: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    stall_seconds: float = 30


def sha256_of(file: Path, name: str = "") -> str:
    with reporting(f"Checking {name or file.name}"), file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


@contextmanager
def only_writer(lock_file: Path, work: str) -> Iterator[None]:
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    with reporting(f"Waiting for another Tapster, which is {work}"):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def unreachable(url: str, error: Exception) -> Unreachable:
    """`error` is the HTTP client's."""
    remedy = "Check your connection and try again."
    if "certificate" in str(error).lower():
        remedy = (
            "If a proxy or an antivirus inspects HTTPS here, add its certificate to the system's, "
            "or name it in SSL_CERT_FILE."
        )
    elif "proxy" in f"{type(error).__name__} {error}".lower():
        remedy = "Check the variables HTTPS_PROXY and ALL_PROXY."
    return Unreachable(f"{url} cannot be reached ({error or type(error).__name__}). {remedy}")


def require_space(folder: Path, needed: int, purpose: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise DownloadFailed(
            f"{purpose} needs {needed / 10**6:,.0f} MB in {folder}, where {free / 10**6:,.0f} MB "
            "are free. Free some space and try again."
        )


def download(remote: RemoteFile, file: Path) -> None:
    """`file` grows until it is whole. After any failure but a wrong sum, it keeps what came."""
    file.touch()
    is_resumed = file.stat().st_size > 0
    try:
        # Asking the server first would fail with no network, where a user has put the file there.
        if is_resumed and file.stat().st_size > remote.size - 10**6 and _is_whole(remote, file):
            return
        _fetch(remote, file)
    except OSError as error:
        remedy = "Free some space and try again." if error.errno == errno.ENOSPC else UNEXPLAINED
        raise DownloadFailed(f"{file} cannot be written: {error.strerror}. {remedy}") from error
    except DownloadFailed:
        if not file.stat().st_size:
            file.unlink()
        raise
    if _is_whole(remote, file):
        return
    file.unlink()
    if not is_resumed:
        differs = "SHA-256" if remote.sha256 else "size"
        raise DownloadFailed(
            f"{remote.url} is not the file that Tapster expects: its {differs} differs."
        )
    log.warning("The part of %s from an earlier start was spoilt.", remote.name)
    download(remote, file)


def _is_whole(remote: RemoteFile, file: Path) -> bool:
    if remote.sha256:
        return sha256_of(file, remote.name) == remote.sha256
    return file.stat().st_size == remote.size


def _fetch(remote: RemoteFile, file: Path) -> None:
    timeout = httpx2.Timeout(remote.stall_seconds, connect=_CONNECT_SECONDS)
    try:
        client = httpx2.Client(headers=remote.headers, timeout=timeout, follow_redirects=True)
    except (ValueError, httpx2.InvalidURL) as error:
        raise unreachable(remote.url, httpx2.ProxyError(str(error))) from error
    furthest, has_begun, pauses = file.stat().st_size, False, iter(PAUSES)
    with client, progress_bar(f"Downloading {remote.name}", "B") as show:
        while True:
            try:
                if _fetch_range(client, remote, file, show):
                    return
                failure: Exception = httpx2.ReadError("the server sent only a part")
            except httpx2.HTTPError as error:
                failure = error
            if file.stat().st_size > furthest:
                furthest, has_begun, pauses = file.stat().st_size, True, iter(PAUSES)
            if not _may_pass(failure, has_begun) or (pause := next(pauses, None)) is None:
                raise _explain(remote, failure, has_begun) from failure
            if pause:
                log.warning("The download broke off, and is tried again in %g s.", pause)
                progress.pause(pause)


def _may_pass(failure: Exception, has_begun: bool) -> bool:
    if isinstance(failure, httpx2.HTTPStatusError):
        status = failure.response.status_code
        return status == _TOO_MANY_REQUESTS or (has_begun and failure.response.is_server_error)
    return has_begun or isinstance(failure, httpx2.ReadError | httpx2.RemoteProtocolError)


def _explain(remote: RemoteFile, failure: Exception, has_begun: bool) -> DownloadFailed:
    if isinstance(failure, httpx2.HTTPStatusError):
        return DownloadFailed(f"{remote.url} answered {failure.response.status_code}.")
    if not has_begun:
        return unreachable(remote.url, failure)
    return Unreachable(
        f"The download of {remote.url} keeps breaking off ({failure}). Check your connection and "
        "try again. It goes on where it stopped."
    )


def _fetch_range(
    client: httpx2.Client, remote: RemoteFile, file: Path, show: Callable[[int, int], None]
) -> bool:
    """Whether there is no more to ask for."""
    have = file.stat().st_size
    headers = {"Accept-Encoding": "identity", "Range": f"bytes={have}-{have + _LONGEST_RANGE - 1}"}
    with client.stream("GET", remote.url, headers=headers) as response:
        if response.status_code == _RANGE_NOT_SATISFIABLE:
            return True
        response.raise_for_status()
        part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("content-range", ""))
        if response.status_code == _PARTIAL_CONTENT and part:
            have, total = min(have, int(part[1])), int(part[2])
        else:
            have, total = 0, 0
        with file.open("r+b") as partial:
            partial.truncate(partial.seek(have))
            for chunk in response.iter_bytes():
                have += partial.write(chunk)
                show(have, total or remote.size)
                if have > 2 * remote.size:
                    return True
        return have >= total
