"""The builds that this machine keeps, for all its data folders."""

import hashlib
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from tapster.native import pinned
from tapster.native.replacing import move_into_place
from tapster.proxy.builds.archives import unpack
from tapster.proxy.builds.download import download
from tapster.proxy.builds.errors import BuildFailed
from tapster.proxy.builds.releases import Build
from tapster.proxy.builds.source import compile_into

log = logging.getLogger(__name__)

# So that a machine which is offline, or was sent a wrong file, does not try at every start.
_RETRY_SECONDS = 24 * 3600


def default_folder() -> Path:
    return platformdirs.user_cache_path("tapster-llama.cpp", False, opinion=False) / pinned.RELEASE


class BuildStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def _only_writer(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"):
                yield
        except OSError as error:
            raise BuildFailed(f"{self.folder} cannot be written: {error}.") from error

    def has(self, build: Build) -> bool:
        return (self.folder / build.name).is_dir()

    def has_any(self, builds: Sequence[Build]) -> bool:
        return any(map(self.has, builds)) or self._compiled_folder("").is_dir()

    def failed_lately(self, build: Build, base_url: str) -> bool:
        mark = self._failure_mark(build, base_url)
        return mark.exists() and time.time() - mark.stat().st_mtime < _RETRY_SECONDS

    def note_failure(self, build: Build, base_url: str) -> None:
        with suppress(OSError):
            self._failure_mark(build, base_url).touch()

    def _failure_mark(self, build: Build, base_url: str) -> Path:
        return self.folder / f"{build.name}-{_digest(base_url)}.failed"

    def downloaded(self, build: Build, base_url: str) -> Path:
        target = self.folder / build.name
        if not target.is_dir():
            with self._only_writer():
                # Another Tapster may have fetched it while this one waited.
                if not target.is_dir():
                    self._download(build, base_url, target)
        return target

    def _download(self, build: Build, base_url: str, target: Path) -> None:
        size = sum(archive.megabytes for archive in build.archives)
        log.info("Downloading llama.cpp %s (%s, %d MB), once.", pinned.RELEASE, build.name, size)
        files = [download(archive, base_url, self.folder) for archive in build.archives]
        unpacking = self.folder / "unpacking"
        shutil.rmtree(unpacking, ignore_errors=True)
        for file in files:
            unpack(file, unpacking)
        if not pinned.library_file(unpacking, "llama"):
            raise BuildFailed(f"{files[0].name} holds no llama library where one is expected.")
        move_into_place(unpacking, target)
        for file in files:
            file.unlink()

    def _compiled_folder(self, cmake_args: str) -> Path:
        # Folders named "source" hold earlier builds, which lack libmtmd.
        return self.folder / (f"compiled-{_digest(cmake_args)}" if cmake_args else "compiled")

    def compiled(self, cmake_args: str = "") -> Path:
        target = self._compiled_folder(cmake_args)
        if not target.is_dir():
            with self._only_writer():
                if not target.is_dir():
                    compile_into(target, self.folder / f"{target.name}-work", cmake_args)
        return target


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
