"""The builds that this machine keeps, for all its data folders."""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import platformdirs

from tapster.native import pinned
from tapster.proxy.builds import source
from tapster.proxy.builds.archives import unpack
from tapster.proxy.builds.errors import BuildFailed
from tapster.proxy.builds.releases import Build
from tapster.proxy.download import RemoteFile, download, only_writer, require_space, sha256_of
from tapster.proxy.progress import reporting

log = logging.getLogger(__name__)

# So that a machine which is offline, or was sent a wrong file, does not try at every start.
_RETRY_SECONDS = 24 * 3600
_SEAL = "tapster-seal.txt"
# An archive and what it unpacks to, as a multiple of the archive.
_ROOM = 3


def default_folder() -> Path:
    return platformdirs.user_cache_path("tapster-llama.cpp", False, opinion=False) / pinned.RELEASE


@dataclass(frozen=True)
class StoredBuild:
    """A folder that Tapster fills itself."""

    folder: Path
    # Changes when the same build would now be made in another way.
    recipe: str
    # Where it comes from. A failure there says nothing about another place.
    origin: str
    _make: Callable[["StoredBuild"], None]

    @property
    def _unfinished(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.unfinished")

    @property
    def _failure_mark(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}-{_digest(self.origin)}.failed")

    @property
    def is_there(self) -> bool:
        return self.folder.is_dir() and not self._unfinished.exists()

    @property
    def is_as_made(self) -> bool:
        """False if a file has changed, or an earlier version made it. It reads every file."""
        with suppress(OSError):
            return (self.folder / _SEAL).read_bytes() == self._seal()
        return False

    @property
    def failed_lately(self) -> bool:
        mark = self._failure_mark
        return mark.exists() and time.time() - mark.stat().st_mtime < _RETRY_SECONDS

    def note_failure(self) -> None:
        with suppress(OSError):
            self._failure_mark.touch()

    def make(self, *, again: bool = False) -> None:
        """Raises `BuildFailed` or `DownloadFailed`."""
        try:
            with only_writer(self.folder.parent / "lock", "getting llama.cpp"):
                # Another Tapster may have done it while this one waited.
                if not self.is_there or (again and not self.is_as_made):
                    self._make(self)
                    self._failure_mark.unlink(missing_ok=True)
        except OSError as error:
            raise BuildFailed(f"{self.folder} cannot be written: {error}.") from error

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """In place, since Windows renames no folder while a scanner reads the DLLs in it."""
        self._unfinished.touch()
        shutil.rmtree(self.folder, ignore_errors=True)
        yield self.folder
        if not pinned.library_file(self.folder, "llama"):
            shutil.rmtree(self.folder, ignore_errors=True)
            raise BuildFailed("What came holds no llama library where one is expected.")
        (self.folder / _SEAL).write_bytes(self._seal())
        self._unfinished.unlink()

    def _seal(self) -> bytes:
        files = (f for f in sorted(self.folder.iterdir()) if f.is_file() and f.name != _SEAL)
        lines = [self.recipe, *(f"{sha256_of(file)}  {file.name}" for file in files)]
        return "\n".join(lines).encode(errors="replace")


def downloaded(store: Path, build: Build, base_url: str) -> StoredBuild:
    return StoredBuild(store / build.name, "download", base_url, partial(_download, build))


def has_archives(store: Path, build: Build) -> bool:
    """Whether a user seems to have put them there. Their sizes are listed only roughly."""
    files = {store / archive.file: archive.megabytes for archive in build.archives}
    return all(f.exists() and f.stat().st_size > (size - 1) * 10**6 for f, size in files.items())


def compiled(store: Path, cmake_args: str = "") -> StoredBuild:
    # Folders named "source" hold earlier builds, which lack libmtmd.
    name = f"compiled-{_digest(cmake_args)}" if cmake_args else "compiled"
    return StoredBuild(store / name, source.RECIPE, "source", partial(_compile, cmake_args))


def _download(build: Build, stored: StoredBuild) -> None:
    store, size = stored.folder.parent, sum(archive.megabytes for archive in build.archives)
    files = [store / archive.file for archive in build.archives]
    have = sum(file.stat().st_size for file in files if file.exists())
    require_space(store, _ROOM * size * 10**6 - have, "It")
    log.info("Downloading llama.cpp %s (%s, %d MB), once.", pinned.RELEASE, build.name, size)
    for archive, file in zip(build.archives, files, strict=True):
        url = f"{stored.origin.rstrip('/')}/{archive.file}"
        download(RemoteFile(url, archive.file, archive.megabytes * 10**6, archive.sha256), file)
    with reporting("Unpacking llama.cpp"), stored.filling() as folder:
        for file in files:
            unpack(file, folder)
    for file in files:
        # A scanner may still have it open.
        with suppress(OSError):
            file.unlink()


def _compile(cmake_args: str, stored: StoredBuild) -> None:
    work = stored.folder.with_name(f"{stored.folder.name}-work")
    binaries = source.compile_in(work, cmake_args)
    with stored.filling() as folder:
        shutil.copytree(binaries, folder, symlinks=True, dirs_exist_ok=True)
    shutil.rmtree(work, ignore_errors=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
