"""Copies of a real llama.cpp in which one function has been made to crash or to do nothing."""

import ctypes
import platform
import shutil
from pathlib import Path

from tapster.native import pinned

_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
# Machine code: an undefined instruction, a return, and a return of 30,000.
CRASH = bytes.fromhex("00000000" if _IS_ARM else "0f0b")
DO_NOTHING = bytes.fromhex("c0035fd6" if _IS_ARM else "c3")
BEST_SCORE = bytes.fromhex("00a68e52c0035fd6" if _IS_ARM else "b830750000c3")


def cpu_back_end(folder: Path) -> Path:
    return (pinned.library_file(folder, "ggml-cpu") or next(folder.glob("*ggml-cpu*"))).resolve()


def spoilt(library: Path, **code_by_function: bytes) -> bytes:
    """Each function is found in the file by the bytes that it has once loaded."""
    loaded, data = ctypes.CDLL(str(library)), library.read_bytes()
    result = bytearray(data)
    for function, code in code_by_function.items():
        start = ctypes.string_at(ctypes.cast(loaded[function], ctypes.c_void_p), 512)
        assert data.count(start) == 1
        result[data.index(start) : data.index(start) + len(code)] = code
    return bytes(result)


def broken_copy(build: Path, folder: Path, **code_by_function: bytes) -> Path:
    shutil.copytree(build, folder, symlinks=True)
    cpu_back_end(folder).write_bytes(spoilt(cpu_back_end(build), **code_by_function))
    return folder
