"""Loads one build of llama.cpp into this process, and collects its log."""

import ctypes
import logging
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tapster.native import pinned
from tapster.native.errors import StartupError, WrongLibrary
from tapster.native.libllama import bindings
from tapster.native.settings import LibrarySpec

log = logging.getLogger(__name__)
llama_log = logging.getLogger("tapster.llama")

# Holds the functions of `bindings.FUNCTIONS` once `load` has run.
api: Any = SimpleNamespace()

_errors: deque[str] = deque(maxlen=6)
_ACCESS_VIOLATION = 0xC0000005 - 2**32
# By a part of the system's message. Windows does not name the file that it misses.
_REMEDIES = {
    "libgomp": "Install your system's package for libgomp, such as libgomp1.",
    "libvulkan": "Install your system's Vulkan loader, such as libvulkan1, and the GPU's driver.",
    "libcuda.so": "Install NVIDIA's driver.",
    "GLIBC": "It was built for a newer Linux than this one.",
}


@dataclass(frozen=True)
class Library:
    spec: LibrarySpec
    llama_file: Path
    llama: ctypes.CDLL


_loaded: list[Library] = []


def _receive_log(level: int, raw: bytes, _: object) -> None:
    text = raw.decode(errors="replace").rstrip()
    if level == bindings.GGML_LOG_LEVEL_ERROR:
        _errors.append(text)
    is_debug = level == bindings.GGML_LOG_LEVEL_DEBUG
    llama_log.log(logging.DEBUG if is_debug else logging.INFO, "%s", text)


_log_callback = bindings.ggml_log_callback(_receive_log)


def take_errors() -> str:
    """libllama returns only a null or a code, and logs the cause."""
    text = "; ".join(_errors)
    _errors.clear()
    return text or "llama.cpp gave no reason"


def loaded() -> Library:
    return _loaded[0]


def load(spec: LibrarySpec) -> None:
    """A process keeps the first build that it loads. Raises `StartupError`."""
    if _loaded:
        return
    folder = spec.folder
    if sys.platform == "win32":
        # ggml loads its back ends by the older search order, which skips their own folder.
        os.add_dll_directory(str(folder))
        ctypes.windll.kernel32.SetDllDirectoryW(str(folder))
    # Windows does not look for a function in a library's dependencies, so each is opened.
    files = [_required(folder, name) for name in ("ggml-base", "ggml", "llama")]
    libraries = [open_library(file) for file in files]
    _bind(bindings.FUNCTIONS, libraries, folder)
    _check_version(folder)
    api.llama_log_set(_log_callback, None)
    _load_back_ends(spec)
    if not api.ggml_backend_dev_by_type(bindings.GGML_BACKEND_DEVICE_TYPE_CPU):
        raise StartupError(
            f"The llama.cpp in {folder} cannot use this CPU. {why_absent(folder, 'cpu')}"
        )
    api.llama_backend_init()
    _loaded.append(Library(spec, files[-1], libraries[-1]))


def _back_ends(folder: Path) -> dict[str, Path]:
    """By names such as "cuda" and "cpu-haswell"."""
    files = (file for file in sorted(folder.glob("*ggml-*")) if file.suffix in (".so", ".dll"))
    return {file.stem.partition("ggml-")[2]: file for file in files}


def _load_back_ends(spec: LibrarySpec) -> None:
    if spec.cpu_variant is None and spec.uses_gpus:
        api.ggml_backend_load_all_from_path(str(spec.folder).encode())
        return
    files = _back_ends(spec.folder)
    others = [name for name in files if not name.startswith(("base", "cpu"))]
    variant = spec.cpu_variant or next(iter(cpu_variants(spec.folder)), None)
    cpu = f"cpu-{variant}" if variant else "cpu"
    for name in [*(others if spec.uses_gpus else ["rpc"]), cpu]:
        # Not ggml_backend_load, which on Windows misreads a path outside the ANSI code page.
        with suppress(KeyError, StartupError, AttributeError):
            start = open_library(files[name]).ggml_backend_init
            start.restype = ctypes.c_void_p
            if back_end := start():
                api.ggml_backend_register(back_end)


def cpu_variants(folder: Path) -> list[str]:
    """Those that this processor can run, from ggml's own choice downwards."""
    scores = {}
    for name, file in _back_ends(folder).items():
        if name.startswith("cpu-"):
            with suppress(StartupError, AttributeError):
                scores[name.removeprefix("cpu-")] = open_library(file).ggml_backend_score()
    return sorted(filter(scores.__getitem__, scores), key=scores.__getitem__, reverse=True)


def load_mtmd() -> None:
    """From the build that is loaded. Raises `StartupError`."""
    folder = loaded().spec.folder
    if not (file := pinned.library_file(folder, "mtmd")):
        raise StartupError(
            f"The llama.cpp in {folder} has no libmtmd, which pictures need. Build it with "
            "-DLLAMA_BUILD_MTMD=ON."
        )
    _bind(bindings.MTMD_FUNCTIONS, [open_library(file)], folder)
    api.mtmd_log_set(_log_callback, None)


def _required(folder: Path, name: str) -> Path:
    if file := pinned.library_file(folder, name):
        return file
    raise WrongLibrary(
        f"{folder} has no {name} library. llama.cpp must be built with BUILD_SHARED_LIBS=ON."
    )


def open_library(file: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(file))
    except OSError as error:
        remedy = next((f" {text}" for sign, text in _REMEDIES.items() if sign in str(error)), "")
        raise StartupError(
            f"{file.name} did not load: {str(error).rstrip('.')}.{remedy}"
        ) from error


def why_absent(folder: Path, backend: str) -> str:
    """ggml passes over a back end that does not load, and says nothing."""
    for file in sorted(folder.glob(f"*ggml-{backend}*"))[:1]:
        try:
            open_library(file)
        except StartupError as error:
            return str(error)
    return f"Its {backend} back end found no device ({take_errors()})."


def _bind(
    functions: dict[str, tuple[Any, ...]], libraries: list[ctypes.CDLL], folder: Path
) -> None:
    for name, (result, *arguments) in functions.items():
        owner = next((library for library in libraries if hasattr(library, name)), None)
        if owner is None:
            raise _wrong_version(folder, f"it has no {name}")
        function = owner[name]
        function.restype, function.argtypes = result, arguments
        setattr(api, name, _fatal(function) if sys.platform == "win32" else function)


def _fatal(function: Callable[..., Any]) -> Callable[..., Any]:
    """On Windows, ctypes turns a crash into an OSError. Nothing can be trusted after one."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except OSError as error:
            print(f"{function.__name__}: {error}", file=sys.stderr, flush=True)
            os._exit(getattr(error, "winerror", None) or _ACCESS_VIOLATION)

    return call


def _check_version(folder: Path) -> None:
    """The structs are passed by value, so another version would misread every setting."""
    version = api.llama_version().decode().removesuffix("-dev")
    commit = api.ggml_commit().decode().removesuffix("-dirty")
    if version != pinned.VERSION:
        raise _wrong_version(folder, f"it is version {version}")
    if commit == "unknown":
        log.warning(
            "The llama.cpp in %s was built outside git and does not know its commit. Unless it is "
            "release %s, it may crash or give wrong answers.",
            folder,
            pinned.RELEASE,
        )
    elif not pinned.COMMIT.startswith(commit):
        raise _wrong_version(folder, f"it is commit {commit}")


def _wrong_version(folder: Path, sign: str) -> WrongLibrary:
    return WrongLibrary(
        f"The llama.cpp in {folder} is not release {pinned.RELEASE} (commit {pinned.COMMIT[:7]}), "
        f"which Tapster needs: {sign}. Build that release, or let Tapster fetch it by "
        "leaving out --llama-dir."
    )
