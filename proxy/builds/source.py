"""Compiles the pinned llama.cpp, whose source comes from the package index."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

from tapster.native import pinned
from tapster.native.loading.cgroups import cpu_quota
from tapster.proxy.builds.archives import unpack
from tapster.proxy.builds.errors import BuildFailed, NoCompiler
from tapster.proxy.download import sha256_of
from tapster.proxy.progress import progress_bar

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
# Raise it when the options or the source's mending change.
RECIPE = "source 2"
_TILE_CONFIG = b"_tile_loadconfig(&tc);"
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
    if not ((folder / name).is_file() and sha256_of(folder / name) == _SOURCE_SHA256):
        folder.mkdir(parents=True, exist_ok=True)
        # With the sum in the requirement, pip checks it before it runs anything from the archive.
        wanted = folder / "requirement.txt"
        wanted.write_text(
            f"{pinned.PACKAGE}=={pinned.PACKAGE_VERSION} --hash=sha256:{_SOURCE_SHA256}\n"
        )
        _pip("download", "--no-deps", "--no-binary", pinned.PACKAGE, "--dest", folder, "-r", wanted)
    return folder / name


def _unpack_source(store: Path, folder: Path) -> None:
    """Once. The folder is whole when it has its mark."""
    if (mark := folder / RECIPE).exists():
        return
    unpack(fetch_source(store), folder, under="vendor/llama.cpp")
    # GCC 12 believes that this instruction reads 8 of its 64 bytes, and leaves the rest unwritten.
    # Every quantised model then crashes on a CPU with AMX.
    amx = folder / "ggml/src/ggml-cpu/amx/mmq.cpp"
    barrier = b'\n#ifdef __GNUC__\n__asm__ volatile("" : : "r"(&tc) : "memory");\n#endif\n'
    amx.write_bytes(amx.read_bytes().replace(_TILE_CONFIG, barrier + _TILE_CONFIG))
    mark.touch()


def compile_in(work: Path, cmake_args: str, target: str = "mtmd") -> Path:
    """Gives the libraries' folder. A build that was broken off goes on where it stopped."""
    if getattr(sys, "frozen", False):
        raise BuildFailed("Only a Tapster that was installed with Python can compile llama.cpp.")
    if not has_compiler():
        raise NoCompiler
    log.info("Compiling llama.cpp %s. This takes a few minutes, once.", pinned.RELEASE)
    source, build = work / "source", work / "build"
    _unpack_source(work.parent, source)
    cmake, generator = _tools(work / "tools")
    own = shlex.split(cmake_args, posix=sys.platform != "win32")
    if any(option.startswith("-G") for option in own):
        generator = []
    _run("Setting up the compiler", cmake, "-S", source, "-B", build, *generator, *_OPTIONS, *own)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or cpu_quota() or os.cpu_count() or 1
    # libmtmd needs the others, so they are built with it.
    last = "llama" if "-DLLAMA_BUILD_MTMD=OFF" in own else target
    options = ("--config", "Release", "--target", last, "--parallel", jobs)
    _run("Compiling llama.cpp", cmake, "--build", build, *options)
    return build / "bin/Release" if (build / "bin/Release").is_dir() else build / "bin"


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
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input")
    _run("Fetching from the Python package index", *pip, *arguments)


def _run(work: str, *command: object) -> None:
    words, last_lines = list(map(str, command)), deque[str](maxlen=_LINES_SHOWN)
    with (
        subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Ctrl-C would make it look like a failed compile, so the server ends it itself.
            process_group=None if sys.platform == "win32" else 0,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as process,
        progress_bar(work, " files") as show,
    ):
        assert process.stdout
        for line in process.stdout:
            last_lines.append(line)
            if step := _STEP.match(line):
                show(int(step[1]), int(step[2]))
    if process.returncode:
        raise BuildFailed(f"{work} failed: {shlex.join(words)}\n{''.join(last_lines).rstrip()}")
