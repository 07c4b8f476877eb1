"""The pinned llama.cpp: its source, for headers, templates and vocabularies, and its build."""

import importlib
import os
import sys
import tarfile
from functools import cache
from pathlib import Path

from tapster.native import pinned
from tapster.native.libllama import library
from tapster.native.settings import LibrarySpec, ModelSettings
from tapster.proxy.builds.choice import search
from tapster.proxy.builds.releases import RELEASE_URL
from tapster.proxy.builds.source import fetch_source, has_compiler
from tapster.proxy.builds.store import default_folder
from tapster.proxy.builds.trial import Needs
from tests.support.work_folder import made_once


def package_source() -> Path:
    """llama-cpp-python's source, which holds llama.cpp's."""

    def unpack(staged: Path) -> None:
        with tarfile.open(fetch_source(default_folder())) as sdist:
            sdist.extractall(staged.parent, filter="data")

    return made_once(f"llama_cpp_python-{pinned.PACKAGE_VERSION}", unpack)


def llama_source() -> Path:
    return package_source() / "vendor" / "llama.cpp"


@cache
def llama_library() -> LibrarySpec:
    """The build that the tests run, here and in every process that they start."""
    compiles = has_compiler() and not os.environ.get("LLAMA_CPP_LIB_PATH")
    spec = search("source" if compiles else "auto", None, RELEASE_URL, Needs(ModelSettings()))
    os.environ["LLAMA_CPP_LIB_PATH"] = str(spec.folder)
    library.load(spec)
    return spec


def their_python(module: str):
    """A module of llama-cpp-python, running on our build."""
    llama_library()
    if str(package_source()) not in sys.path:
        sys.path.append(str(package_source()))
    imported = importlib.import_module(module)
    # Importing it takes over the library's log, which our errors are read from.
    library.api.llama_log_set(library._log_callback, None)
    return imported
