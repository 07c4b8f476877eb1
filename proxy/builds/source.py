"""Compiles the pinned llama.cpp, whose source comes from the package index."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tapster.native import pinned
from tapster.native.loading.cgroups import cpu_quota
from tapster.native.replacing import move_into_place
from tapster.proxy.builds.archives import unpack
from tapster.proxy.builds.download import has_sum
from tapster.proxy.builds.errors import BuildFailed

log = logging.getLogger(__name__)

_SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_NOT_LOADED = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_RPC=ON",
    "-DLLAMA_ALL_WARNINGS=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in _NOT_LOADED),
    "-DLLAMA_BUILD_MTMD=ON",
    "-DMTMD_VIDEO=OFF",
    # The libraries find each other wherever their folder is moved.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    f"-DCMAKE_INSTALL_RPATH={'@loader_path' if sys.platform == 'darwin' else '$ORIGIN'}",
    # The source is unpacked without its git history, which is where it would find its commit.
    "-DGIT_EXE=OFF",
    f"-DLLAMA_BUILD_COMMIT={pinned.COMMIT[:7]}",
)
_STEP = re.compile(r"\[(\d+)/(\d+)\]")
_LINES_SHOWN = 20


def has_compiler() -> bool:
    if (
        sys.platform == "win32"
        and Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio").is_dir()
    ):
        return True
    return bool(os.environ.get("CXX") or any(map(shutil.which, ("c++", "g++", "clang++", "cl"))))


def fetch_source(folder: Path) -> Path:
    """The source archive, which pip takes from whichever index the user has set up."""
    name = f"{pinned.PACKAGE.replace('-', '_')}-{pinned.PACKAGE_VERSION}.tar.gz"
    if not ((folder / name).is_file() and has_sum(folder / name, _SOURCE_SHA256)):
        folder.mkdir(parents=True, exist_ok=True)
        # With the sum in the requirement, pip checks it before it runs anything from the archive.
        wanted = folder / "requirement.txt"
        wanted.write_text(
            f"{pinned.PACKAGE}=={pinned.PACKAGE_VERSION} --hash=sha256:{_SOURCE_SHA256}\n"
        )
        _pip("download", "--no-deps", "--no-binary", pinned.PACKAGE, "--dest", folder, "-r", wanted)
    return folder / name


def compile_into(target: Path, work: Path, cmake_args: str) -> None:
    """`work` is kept until the end, so a build that was broken off goes on where it stopped."""
    if not has_compiler():
        raise BuildFailed("llama.cpp cannot be compiled here, as no C++ compiler was found.")
    log.info("Compiling llama.cpp %s. This takes a few minutes, once.", pinned.RELEASE)
    source, build = work / "source", work / "build"
    if not source.exists():
        unpack(fetch_source(work.parent), work / "unpacking", under="vendor/llama.cpp")
        move_into_place(work / "unpacking", source)
    cmake, generator = _tools(work / "tools")
    own = shlex.split(cmake_args, posix=sys.platform != "win32")
    if any(option.startswith("-G") for option in own):
        generator = []
    _run([cmake, "-S", source, "-B", build, *generator, *_OPTIONS, *own])
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or cpu_quota() or os.cpu_count() or 1
    # libmtmd needs the others, so they are built with it.
    last = "llama" if "-DLLAMA_BUILD_MTMD=OFF" in own else "mtmd"
    _run([cmake, "--build", build, "--config", "Release", "--target", last, "--parallel", jobs])
    binaries = build / "bin"
    move_into_place(binaries / "Release" if (binaries / "Release").is_dir() else binaries, target)
    shutil.rmtree(work, ignore_errors=True)


def _tools(folder: Path) -> tuple[str, list[str]]:
    """CMake, and its options for Ninja. What the machine lacks comes from the package index."""
    # On Windows, CMake's own choice finds Visual Studio from any prompt.
    names = ["cmake"] if sys.platform == "win32" else ["cmake", "ninja"]
    if missing := [name for name in names if not shutil.which(name)]:
        _pip("install", "--upgrade", "--only-binary", ":all:", "--target", folder, *missing)
    path = os.pathsep.join(
        [os.environ.get("PATH", ""), str(folder / "cmake/data/bin"), str(folder / "bin")]
    )
    cmake, *ninja = (shutil.which(name, path=path) or name for name in names)
    return cmake, [f"-DCMAKE_MAKE_PROGRAM={ninja[0]}", "-GNinja"] if ninja else []


def _pip(*arguments: object) -> None:
    _run([sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments])


def _run(command: Sequence[object]) -> None:
    words, last_lines = list(map(str, command)), deque[str](maxlen=_LINES_SHOWN)
    with (
        subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
        tqdm(desc="Compiling", unit=" files", disable=None, delay=1) as bar,
    ):
        assert process.stdout
        for line in process.stdout:
            last_lines.append(line)
            if step := _STEP.match(line):
                _show(bar, int(step[1]), int(step[2]))
    if process.returncode:
        raise BuildFailed(
            f"This step of compiling llama.cpp failed: {shlex.join(words)}\n{''.join(last_lines)}"
        )


def _show(bar: "tqdm[Any]", done: int, total: int) -> None:
    if not bar.disable:
        bar.total = total
        bar.update(done - bar.n)
    elif 10 * done // total > 10 * (done - 1) // total:
        # With no terminal there is no bar.
        log.info("Compiled %d of %d files.", done, total)
