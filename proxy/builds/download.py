"""Downloads one archive, going on from where an earlier try stopped, and checks its sum."""

import hashlib
from pathlib import Path

import httpx
from tqdm import tqdm

from tapster.proxy.builds.errors import BuildFailed, Unreachable
from tapster.proxy.builds.releases import Archive

_TIMEOUT = httpx.Timeout(30, connect=5)
# Tries in a row that bring nothing new.
_MOST_FRUITLESS = 2
_PARTIAL_CONTENT, _RANGE_NOT_SATISFIABLE = 206, 416


def has_sum(file: Path, sha256: str) -> bool:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest() == sha256


def download(archive: Archive, base_url: str, folder: Path) -> Path:
    url, file = f"{base_url.rstrip('/')}/{archive.file}", folder / archive.file
    file.touch()
    is_resumed = file.stat().st_size > 0
    if not (is_resumed and has_sum(file, archive.sha256)):
        _fetch(url, file, archive)
    if has_sum(file, archive.sha256):
        return file
    file.unlink()
    if is_resumed:
        # The part from before may be what was wrong.
        return download(archive, base_url, folder)
    raise BuildFailed(f"{url} is not the file that Tapster expects: its SHA-256 differs.")


def _fetch(url: str, file: Path, archive: Archive) -> None:
    fruitless = 0
    while True:
        before = file.stat().st_size
        try:
            _fetch_rest(url, file, archive)
            return
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise Unreachable(f"{url} cannot be reached ({error}).") from error
        except httpx.HTTPStatusError as error:
            raise BuildFailed(f"{url} answered {error.response.status_code}.") from error
        except httpx.HTTPError as error:
            fruitless = 0 if file.stat().st_size > before else fruitless + 1
            if fruitless == _MOST_FRUITLESS:
                raise Unreachable(f"The download of {url} keeps breaking off ({error}).") from error


def _fetch_rest(url: str, file: Path, archive: Archive) -> None:
    have, expected = file.stat().st_size, archive.megabytes * 10**6
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with httpx.stream(
        "GET", url, headers=headers, timeout=_TIMEOUT, follow_redirects=True
    ) as response:
        if response.status_code == _RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        if response.status_code != _PARTIAL_CONTENT:
            have = 0
        total = have + int(response.headers.get("content-length", expected - have))
        bar = tqdm(
            desc=archive.file, initial=have, total=total, unit="B", unit_scale=True, disable=None
        )
        with bar, file.open("ab" if have else "wb") as partial:
            for chunk in response.iter_raw():
                have += partial.write(chunk)
                bar.update(len(chunk))
                if have > 2 * expected:
                    return
