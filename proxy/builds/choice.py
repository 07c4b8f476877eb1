"""Decides which build of llama.cpp to run, and takes the next best when one does not work."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from tapster.native import pinned
from tapster.native.errors import StartupError
from tapster.proxy.builds.errors import BuildFailed, Unreachable
from tapster.proxy.builds.machine import this_machine
from tapster.proxy.builds.releases import RELEASE_URL, Build, builds_for
from tapster.proxy.builds.store import BuildStore, default_folder
from tapster.proxy.config import Config

log = logging.getLogger(__name__)

# A first start of CUDA can compile its kernels for the card.
_PROBE_SECONDS = 300
# Where a clone, an installation or a build folder keeps its libraries.
_SUBFOLDERS = ("", "bin", "lib", "bin/Release", "build/bin", "build/bin/Release")


def find_library(config: Config) -> Path:
    """The folder that holds the libraries. It may take a download or a compile."""
    wanted, store = config.llama_build, BuildStore(default_folder())
    if config.llama_dir:
        return _own_folder(config.llama_dir.expanduser(), "--llama-dir")
    cmake_args = os.environ.get("CMAKE_ARGS", "").strip()
    if wanted == "source":
        return store.compiled(cmake_args)
    if wanted == "auto":
        # llama-cpp-python's variable for the same purpose.
        if own := os.environ.get("LLAMA_CPP_LIB_PATH"):
            return _own_folder(Path(own), "LLAMA_CPP_LIB_PATH")
        if installed := _installed_package():
            log.info("Using the llama.cpp of the installed %s.", pinned.PACKAGE)
            return installed
        if cmake_args:
            try:
                return store.compiled(cmake_args)
            except BuildFailed as error:
                log.warning("CMAKE_ARGS is set, but has no effect. %s", error)
    builds = builds_for(this_machine(), wanted)
    base_url = config.llama_mirror or RELEASE_URL
    return _best_release(builds, base_url, store, insists=wanted != "auto") or _compiled(
        store, builds, base_url
    )


def _own_folder(folder: Path, setting: str) -> Path:
    for name in _SUBFOLDERS:
        if pinned.library_file(folder / name, "llama"):
            return (folder / name).absolute()
    raise StartupError(
        f"{setting} names {folder}, which holds no llama library. Name the folder of a llama.cpp "
        f"{pinned.RELEASE} that was built with BUILD_SHARED_LIBS=ON."
    )


def _installed_package() -> Path | None:
    with suppress(metadata.PackageNotFoundError):
        package = metadata.distribution(pinned.PACKAGE)
        folder = Path(str(package.locate_file("llama_cpp/lib")))
        if package.version == pinned.PACKAGE_VERSION and pinned.library_file(folder, "llama"):
            return folder
    return None


def _best_release(
    builds: Sequence[Build], base_url: str, store: BuildStore, *, insists: bool
) -> Path | None:
    may_wait, is_reachable = store.has_any(builds) and not insists, True
    for build in builds:
        if not store.has(build):
            if not is_reachable:
                store.note_failure(build, base_url)
            if not is_reachable or (may_wait and store.failed_lately(build, base_url)):
                continue
        try:
            folder = store.downloaded(build, base_url)
            _probe(folder, build)
        except BuildFailed as error:
            log.warning("The %s build of llama.cpp cannot be used. %s", build.name, error)
            store.note_failure(build, base_url)
            is_reachable = is_reachable and not isinstance(error, Unreachable)
        else:
            log.info("Using llama.cpp %s, %s, in %s.", pinned.RELEASE, build.name, folder)
            return folder
    return None


def _probe(folder: Path, build: Build) -> None:
    command = [
        sys.executable,
        "-P",
        "-m",
        "tapster.native.libllama.probe",
        str(folder),
        build.backend,
    ]
    try:
        ran = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise BuildFailed(f"It did not finish a short test in {_PROBE_SECONDS} s.") from error
    if ran.returncode:
        last_words = " ".join(ran.stderr.decode(errors="replace").splitlines()[-3:])
        crash = f"It crashed in a short test, with code {ran.returncode}. {last_words}"
        raise BuildFailed(
            ran.stdout.decode(errors="replace") if ran.returncode == 1 and ran.stdout else crash
        )


def _compiled(store: BuildStore, builds: Sequence[Build], base_url: str) -> Path:
    try:
        folder = store.compiled()
    except BuildFailed as error:
        remedy = "Install a C++ compiler"
        if builds:
            files = " and ".join(archive.file for archive in builds[0].archives)
            remedy = (
                f"Check the connection and start again. Or fetch {files} from {base_url} "
                f"elsewhere, and put it into {store.folder}. Or install a C++ compiler"
            )
        raise StartupError(f"Tapster has no llama.cpp to run. {error}\n{remedy}.") from error
    log.info("Using llama.cpp %s, compiled here, in %s.", pinned.RELEASE, folder)
    return folder
