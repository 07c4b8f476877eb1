"""Decides which build of llama.cpp to run, and takes the next best when one does not work."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path

from tapster.native import pinned
from tapster.native.errors import StartupError, WrongLibrary
from tapster.native.settings import LibrarySpec, ModelSettings
from tapster.proxy.builds import store
from tapster.proxy.builds.errors import BuildFailed, NoCompiler
from tapster.proxy.builds.machine import Machine, this_machine
from tapster.proxy.builds.releases import RELEASE_URL, Build, advice_for, builds_for
from tapster.proxy.builds.store import StoredBuild
from tapster.proxy.builds.trial import CpuFailed, GpuFailed, Needs, try_build, try_other_ways
from tapster.proxy.config import Config, ModelEntry
from tapster.proxy.download import DownloadFailed, Unreachable

log = logging.getLogger(__name__)

# Where a clone, an installation or a build folder keeps its libraries.
_SUBFOLDERS = ("", "bin", "lib", "bin/Release", "build/bin", "build/bin/Release")
# The settings that say which devices and kernels a model will use.
_TRIED = {"device", "split_mode", "main_gpu", "rpc_servers", "flash_attn"}
# Enough to meet a fault in the sharing of work.
_THREADS = 2
_COMPILED = "the build compiled here"

# A build's name in the log, and a function that gets and tries it.
Candidate = tuple[str, Callable[[], LibrarySpec]]


def find_library(config: Config, entry: ModelEntry) -> LibrarySpec:
    """A build that has just computed rightly here. It may take a download or a compile."""
    threads = min(entry.threads or _THREADS, _THREADS)
    needs = Needs(ModelSettings(**entry.model_dump(include=_TRIED), threads=threads), entry.repack)
    return search(config.llama_build, config.llama_dir, config.llama_mirror or RELEASE_URL, needs)


@cache
def search(wanted: str, own_folder: Path | None, base_url: str, needs: Needs) -> LibrarySpec:
    """Once for a process, so that a model which fills the GPU fails no other's trial."""
    return _Search(wanted, own_folder, base_url, needs).run()


class _Search:
    def __init__(self, wanted: str, own_folder: Path | None, base_url: str, needs: Needs) -> None:
        self._wanted, self._own_folder = wanted, own_folder
        self._base_url, self._needs = base_url, needs
        self._store = store.default_folder()
        self._builds: list[Build] = []
        self._failures: list[tuple[str, StartupError]] = []

    def run(self) -> LibrarySpec:
        for name, get in self._candidates():
            try:
                spec = get()
            except (BuildFailed, DownloadFailed) as error:
                log.warning("Tapster cannot use %s. %s", name, error)
                self._failures.append((name, error))
            else:
                log.info("Using llama.cpp %s: %s, in %s.", pinned.RELEASE, name, spec.folder)
                return spec
        reasons = (f"\n- {name[0].upper()}{name[1:]}: {error}" for name, error in self._failures)
        raise StartupError(f"Tapster has no llama.cpp to run.{''.join(reasons)}{self._by_hand()}")

    def _failed(self, kind: type[StartupError]) -> bool:
        return any(isinstance(error, kind) for _, error in self._failures)

    def _candidates(self) -> Iterator[Candidate]:
        """Each is taken only after the one before it has failed."""
        if own := self._own():
            yield own[0], partial(self._use_own, own[1])
        cmake_args = os.environ.get("CMAKE_ARGS", "").strip()
        asked, plain = store.compiled(self._store, cmake_args), store.compiled(self._store)
        if self._wanted == "source" and not asked.is_there:
            # Whoever asks for the source wants to hear why it does not compile.
            _make(asked)
        if cmake_args and self._wanted in ("auto", "source"):
            yield f"{_COMPILED} with CMAKE_ARGS", partial(self._use, asked, None)
        elif self._wanted == "source":
            yield _COMPILED, partial(self._use, plain, None)
        machine = this_machine()
        yield from self._releases(machine)
        for name, error in self._failures:
            if isinstance(error, GpuFailed):
                yield f"{name} without the GPU", partial(_passed, error)
        is_untried = _COMPILED not in dict(self._failures)
        if is_untried and (plain.is_there or self._may_compiling_help(machine)):
            yield _COMPILED, partial(self._use, plain, None)

    def _releases(self, machine: Machine) -> Iterator[Candidate]:
        if advice := advice_for(machine):
            log.warning("%s", advice)
        self._builds = builds_for(machine, "auto" if self._wanted == "source" else self._wanted)
        for build in filter(self._is_worth_asking, self._builds):
            use = partial(self._use_release, build, build.obstacle_on(machine))
            yield f"the {build.name} build", use

    def _may_compiling_help(self, machine: Machine) -> bool:
        # On Windows, a compiled build would need the same runtime as the others.
        lacks_runtime = machine.system == "Windows" and any(
            build.obstacle_on(machine) for build in self._builds
        )
        return not self._failed(NoCompiler) and (self._failed(Unreachable) or not lacks_runtime)

    def _own(self) -> tuple[str, Path] | None:
        if self._own_folder:
            return _named(self._own_folder.expanduser(), "--llama-dir")
        if self._wanted != "auto":
            return None
        # llama-cpp-python's variable for the same purpose.
        if folder := os.environ.get("LLAMA_CPP_LIB_PATH"):
            return _named(Path(folder), "LLAMA_CPP_LIB_PATH")
        return _installed_package()

    def _use_own(self, folder: Path) -> LibrarySpec:
        try:
            return try_build(folder, None, self._needs)
        except CpuFailed as failure:
            return try_other_ways(failure, None, self._needs)

    def _stored(self, build: Build) -> StoredBuild:
        return store.downloaded(self._store, build, self._base_url)

    def _is_worth_asking(self, build: Build) -> bool:
        stored = self._stored(build)
        if stored.is_there or store.has_archives(self._store, build):
            return True
        if self._failed(Unreachable):
            stored.note_failure()
            return False
        others = [store.compiled(self._store), *map(self._stored, self._builds)]
        may_wait = self._wanted == "auto" and any(other.is_there for other in others)
        return not (may_wait and stored.failed_lately)

    def _use_release(self, build: Build, obstacle: str | None) -> LibrarySpec:
        stored = self._stored(build)
        # The build for the CPU is small, so it is worth finding out whether the obstacle is real.
        if obstacle and not (stored.is_there or build.backend in ("cpu", self._wanted)):
            raise BuildFailed(f"{obstacle} --llama-build {build.backend} tries it anyway.")
        try:
            return self._use(stored, None if build.backend == "cpu" else build.backend)
        except BuildFailed as error:
            if obstacle and stored.is_there and not isinstance(error, GpuFailed):
                raise BuildFailed(obstacle) from error
            raise

    def _use(self, stored: StoredBuild, backend: str | None) -> LibrarySpec:
        if not stored.is_there:
            _make(stored)
        try:
            return self._try_or_make_again(stored, backend)
        except CpuFailed as failure:
            return try_other_ways(failure, backend, self._needs)
        except WrongLibrary as error:
            raise BuildFailed(str(error)) from error

    def _try_or_make_again(self, stored: StoredBuild, backend: str | None) -> LibrarySpec:
        try:
            return try_build(stored.folder, backend, self._needs)
        except (BuildFailed, WrongLibrary) as failure:
            if stored.failed_lately or stored.is_as_made:
                raise
            log.warning(
                "The llama.cpp in %s is damaged or outdated, and is made again. %s",
                *(stored.folder, failure),
            )
            try:
                _make(stored, again=True)
            except (BuildFailed, DownloadFailed) as error:
                log.warning("It could not be made again. %s", error)
                raise failure from error
        return try_build(stored.folder, backend, self._needs)

    def _by_hand(self) -> str:
        if not self._failed(Unreachable):
            return ""
        files = " and ".join(archive.file for archive in self._builds[0].archives)
        return f"\nOr fetch {files} from {self._base_url} elsewhere, and put it into {self._store}."


def _passed(failure: GpuFailed) -> LibrarySpec:
    return failure.without_gpus


def _make(stored: StoredBuild, *, again: bool = False) -> None:
    try:
        stored.make(again=again)
    except (BuildFailed, DownloadFailed) as error:
        # A file that a scanner holds is soon free again.
        if not isinstance(error.__cause__, OSError):
            stored.note_failure()
        raise


def _named(folder: Path, setting: str) -> tuple[str, Path]:
    for name in _SUBFOLDERS:
        if pinned.library_file(folder / name, "llama"):
            return f"the build that {setting} names", (folder / name).absolute()
    raise StartupError(
        f"{setting} names {folder}, which holds no llama library. Name the folder of a llama.cpp "
        f"{pinned.RELEASE} that was built with BUILD_SHARED_LIBS=ON."
    )


def _installed_package() -> tuple[str, Path] | None:
    with suppress(metadata.PackageNotFoundError):
        package = metadata.distribution(pinned.PACKAGE)
        folder = Path(str(package.locate_file("llama_cpp/lib")))
        if package.version == pinned.PACKAGE_VERSION and pinned.library_file(folder, "llama"):
            return f"the build of the installed {pinned.PACKAGE}", folder
    return None
