"""The one llama.cpp that Tapster runs. The cache relies on how exactly it treats its cells."""

from pathlib import Path

RELEASE = "b12651"
COMMIT = "f5e6915c28f10330885fcb9243a93ae98d3115ab"
VERSION = "1.0.0"
# This release of llama-cpp-python holds the same commit, and so brings it to the package index.
PACKAGE, PACKAGE_VERSION = "llama-cpp-python", "0.3.38"

_FILE_NAMES = ("lib{}.so", "lib{}.dylib", "{}.dll", "lib{}.dll")


def library_file(folder: Path, name: str) -> Path | None:
    """The shared library of this name, however the system spells it."""
    files = (folder / pattern.format(name) for pattern in _FILE_NAMES)
    return next((file for file in files if file.is_file()), None)
