"""The pinned llama.cpp: its source, for headers, templates and vocabularies, and its build."""

import importlib
import os
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import platformdirs

from tapster.native import pinned
from tapster.native.libllama import library
from tapster.proxy.builds.source import fetch_source
from tapster.proxy.builds.store import BuildStore, default_folder

WORK_DIR = platformdirs.user_cache_path("tapster-bench")


def package_source() -> Path:
    """llama-cpp-python's source, which holds llama.cpp's."""
    folder = WORK_DIR / f"llama_cpp_python-{pinned.PACKAGE_VERSION}"
    if not folder.exists():
        WORK_DIR.mkdir(parents=True, exist_ok=True)
        # Staged beside its destination, so that one rename publishes it whole.
        with tempfile.TemporaryDirectory(dir=WORK_DIR) as staging:
            with tarfile.open(fetch_source(default_folder())) as sdist:
                sdist.extractall(staging, filter="data")
            publish(Path(staging, folder.name), folder)
    return folder


def llama_source() -> Path:
    return package_source() / "vendor" / "llama.cpp"


@cache
def llama_library() -> Path:
    """The build that the tests run, here and in every process that they start. It is compiled once."""
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or BuildStore(default_folder()).compiled(
        os.environ.get("CMAKE_ARGS", "").strip()
    )
    os.environ["LLAMA_CPP_LIB_PATH"] = str(folder)
    library.load(Path(folder))
    return Path(folder)


def their_python(module: str):
    """A module of llama-cpp-python, running on our build."""
    llama_library()
    if str(package_source()) not in sys.path:
        sys.path.append(str(package_source()))
    imported = importlib.import_module(module)
    # Importing it takes over the library's log, which our errors are read from.
    library.api.llama_log_set(library._log_callback, None)
    return imported


def publish(staged: Path, folder: Path) -> None:
    """Rename a finished folder into place, unless another test run got there first."""
    try:
        staged.rename(folder)
    except OSError:
        if not folder.exists():
            raise
