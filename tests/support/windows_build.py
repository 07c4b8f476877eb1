"""Puts llama.cpp's DLLs into the given folder, and fetches what the tests under Wine need.

MinGW compiles them, so they have its C++ library where llama.cpp's releases have Microsoft's.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from tapster.native import pinned
from tapster.proxy.builds import source
from tapster.proxy.builds.store import default_folder
from tests.support.llama_source import package_source
from tests.support.models import one_layer_model, smol_model
from tests.support.release import RELEASE_OPTIONS, X64_OPTIONS
from tests.support.work_folder import made_once

_COMPILER = "x86_64-w64-mingw32-{}-posix"
_OPTIONS = (
    "-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DGGML_OPENMP=OFF "
    f"-DCMAKE_C_COMPILER={_COMPILER.format('gcc')} -DCMAKE_CXX_COMPILER={_COMPILER.format('g++')} "
    # MinGW's headers lack a struct that ggml uses on later versions of Windows.
    "-DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601 "
    # It spills AVX registers to a stack that it has not aligned. Less optimising compiles sooner.
    "'-DCMAKE_C_FLAGS_RELEASE=-O2 -DNDEBUG -Wa,-muse-unaligned-vector-move' "
    "'-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG -Wa,-muse-unaligned-vector-move' "
    f"{RELEASE_OPTIONS} {X64_OPTIONS}"
)
_RUNTIME = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")


def _compile(folder: Path) -> None:
    work = default_folder() / "windows-work"
    shutil.copytree(source.compile_in(work, _OPTIONS), folder)
    shutil.rmtree(work)
    for name in _RUNTIME:
        where = [_COMPILER.format("g++"), f"-print-file-name={name}"]
        shutil.copy(subprocess.check_output(where, text=True).strip(), folder)


if __name__ == "__main__":
    built = made_once(f"windows-{pinned.RELEASE}", _compile)
    shutil.copytree(built, sys.argv[1], dirs_exist_ok=True)
    package_source(), smol_model(), one_layer_model()
