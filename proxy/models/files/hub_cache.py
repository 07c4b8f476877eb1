"""Downloads a repo's files into the hub's own cache, laid out as other programs expect it."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tapster.native.errors import StartupError
from tapster.native.replacing import move_into_place
from tapster.proxy.download import RemoteFile, download, only_writer, require_space

_LEAST_SECONDS, _MOST_SECONDS = 30, 24 * 3600
# What the server says goes into paths.
_HASH = re.compile(r"[\w-]+", re.ASCII)
_PLAIN_NAME = re.compile(r"(?!\.\.?\Z)[^/\\:]+")


@dataclass(frozen=True)
class Listing:
    repo: str
    commit: str
    # Each file's SHA-256, where the hub gives it.
    files: dict[str, str | None]
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def snapshot(self) -> Path:
        return _folder(self.repo) / "snapshots" / self.commit


def _folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def _patience() -> float:
    """A mirror may be silent while it fetches a file. Windows takes no timeout of many days."""
    wanted = max(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    return min(max(_LEAST_SECONDS, wanted), _MOST_SECONDS)


def _listing_file(repo: str, commit: str) -> Path:
    return _folder(repo) / "tapster" / f"{commit}.json"


def snapshots(repo: str) -> list[Path]:
    """The newest first."""
    return sorted(_folder(repo).glob("snapshots/*"), key=lambda s: s.stat().st_mtime, reverse=True)


def latest_listing(repo: str) -> Listing:
    # Every mirror has this route, and not all have the one for a commit's tree.
    info = HfApi().model_info(repo, timeout=_patience(), files_metadata=True)
    if not _HASH.fullmatch(info.sha or ""):
        raise StartupError(f"{constants.ENDPOINT} names no commit of {repo}. Check HF_ENDPOINT.")
    files = {
        file.rfilename: file.lfs.sha256 if file.lfs else None
        for file in info.siblings or []
        if all(map(_PLAIN_NAME.fullmatch, file.rfilename.split("/")))
    }
    sizes = {f.rfilename: f.size or (f.lfs.size if f.lfs else 0) for f in info.siblings or []}
    return Listing(repo, str(info.sha), files, sizes)


def cached_listing(repo: str, commit: str) -> Listing | None:
    """None if another program fetched only single files."""
    with suppress(OSError, ValueError):
        return Listing(repo, commit, json.loads(_listing_file(repo, commit).read_bytes()))
    with suppress(errors.CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(repo, revision=commit)
        return Listing(repo, commit, dict.fromkeys(file.path for file in tree))
    return None


def fetch(listing: Listing, names: Sequence[str], *, is_latest: bool = True) -> Path:
    """Gives the snapshot's folder. The files appear there once all of them have come."""
    folder = _folder(listing.repo)
    lock = folder.parent / ".locks" / folder.name / "tapster.lock"
    with only_writer(lock, f"downloading {listing.repo}"):
        parts = [
            _Part.of(listing, name) for name in names if not (listing.snapshot / name).is_file()
        ]
        (folder / "blobs").mkdir(parents=True, exist_ok=True)
        for part in parts:
            part.drop_outdated()
        require_space(folder, sum(part.missing_bytes for part in parts), listing.repo)
        for part in parts:
            if not part.blob.is_file():
                download(part.remote, part.partial)
        listing.snapshot.mkdir(parents=True, exist_ok=True)
        _write(_listing_file(listing.repo, listing.commit), json.dumps(listing.files))
        for part in parts:
            part.publish(listing.snapshot / part.remote.name)
        if is_latest:
            _write(folder / "refs" / "main", listing.commit)
    return listing.snapshot


def _prefix(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def _partials(repo: str, name: str) -> list[Path]:
    return list((_folder(repo) / "blobs").glob(f"{_prefix(name)}-*.partial"))


def _own_mark(repo: str, name: str) -> Path:
    """It names the blob of a file that Tapster downloaded. Other programs share this cache."""
    return _folder(repo) / "tapster" / f"{_prefix(name)}.own"


def is_own(repo: str, name: str) -> bool:
    return _own_mark(repo, name).is_file()


def bytes_here(listing: Listing, name: str) -> int:
    for file in (listing.snapshot / name, *_partials(listing.repo, name)):
        with suppress(OSError):
            return file.stat().st_size
    return 0


def delete_partial(repo: str, name: str) -> None:
    for file in _partials(repo, name):
        file.unlink()


def delete(repo: str, name: str) -> None:
    """Only if Tapster downloaded it."""
    if (mark := _own_mark(repo, name)).is_file():
        blob = _folder(repo) / "blobs" / Path(mark.read_text()).name
        copies = (snapshot / name for snapshot in snapshots(repo))
        own = [file for file in copies if not file.is_symlink() or file.resolve() == blob.resolve()]
        links = (file for file in _folder(repo).glob("snapshots/**/*") if file not in own)
        is_shared = any(file.resolve() == blob.resolve() for file in links)
        for file in (*own, *[blob] * (not is_shared), mark):
            file.unlink(missing_ok=True)


def remote_file(listing: Listing, name: str) -> RemoteFile:
    url = hf_hub_url(listing.repo, name, revision=listing.commit)
    size, sha256 = listing.sizes.get(name, 0), listing.files[name]
    return RemoteFile(url, name, size, sha256, build_hf_headers(), _patience())


def search(words: str, most: int) -> list[str]:
    """The repos with GGUFs that are downloaded most."""
    query = {"search": words, "filter": "gguf", "sort": "downloads", "limit": str(most)}
    answer = get_session().get(
        f"{constants.ENDPOINT}/api/models",
        params=query,
        headers=build_hf_headers(),
        timeout=_patience(),
    )
    if not answer.is_success:
        raise StartupError(
            f"{constants.ENDPOINT} answered {answer.status_code} to the search. Name the model's "
            "repository instead, as OWNER/REPO."
        )
    return [str(found["id"]) for found in answer.json()]


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)


@dataclass(frozen=True)
class _Part:
    repo: str
    remote: RemoteFile
    blob: Path

    @classmethod
    def of(cls, listing: Listing, name: str) -> "_Part":
        remote = remote_file(listing, name)
        metadata = get_hf_file_metadata(remote.url, timeout=_patience())
        if metadata.size is None or not _HASH.fullmatch(metadata.etag or ""):
            raise StartupError(f"{remote.url} comes with no size or no ETag. Check HF_ENDPOINT.")
        blob = _folder(listing.repo) / "blobs" / str(metadata.etag)
        return cls(listing.repo, replace(remote, size=metadata.size), blob)

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{_prefix(self.remote.name)}-{self.blob.name[:16]}.partial")

    @property
    def missing_bytes(self) -> int:
        have = (file.stat().st_size for file in (self.blob, self.partial) if file.is_file())
        return self.remote.size - next(have, 0)

    def drop_outdated(self) -> None:
        """Parts of the file as it once was, and those that the hub's library never takes up."""
        left = {
            *_partials(self.repo, self.remote.name),
            *self.blob.parent.glob(f"{self.blob.name}*.incomplete"),
        }
        for file in left if self.blob.is_file() else left - {self.partial}:
            with suppress(OSError):
                file.unlink()

    def publish(self, target: Path) -> None:
        is_new = not self.blob.is_file()
        if is_new:
            _write(_own_mark(self.repo, self.remote.name), self.blob.name)
            move_into_place(self.partial, self.blob)
        self.partial.unlink(missing_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        # Windows allows links only in its developer mode.
        with suppress(OSError):
            target.symlink_to(os.path.relpath(self.blob, target.parent))
        if not target.is_file():
            (move_into_place if is_new else shutil.copyfile)(self.blob, target)
