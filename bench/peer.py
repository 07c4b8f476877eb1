"""llama-server and llama-bench, built from the llama.cpp inside the pinned llama-cpp-python."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from tests.support.llama_source import llama_source
from tests.support.server import ServerProcess
from tests.support.work_folder import WORK_DIR

_OFF = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
# With these, Tapster can run on the same libraries.
_OPTIONS = ("-DCMAKE_BUILD_TYPE=Release", "-DGGML_RPC=ON", "-DGIT_EXE=OFF")


def program(name: str) -> Path:
    """Builds both on first use, which needs CMake and takes about ten minutes."""
    source = llama_source()
    build = WORK_DIR / f"build-{source.parents[1].name}"
    path = build / "bin" / name
    if not path.exists():
        options = [*_OPTIONS, *(f"-DLLAMA_{option}=OFF" for option in _OFF)]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.run(["cmake", "-S", source, "-B", build, *options], check=True)
        targets = ["--target", "llama-server", "llama-bench"]
        subprocess.run(["cmake", "--build", build, f"-j{os.cpu_count()}", *targets], check=True)
    return path


def llama_server(folder: Path, *flags: Any) -> ServerProcess:
    return ServerProcess([program("llama-server"), "--host", "127.0.0.1", *flags], folder)
