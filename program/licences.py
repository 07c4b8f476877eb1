"""Gathers the licences of all that the program bundles into one text."""

import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

_LICENCE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
_STATIC = Path(__file__).parents[1] / "webui/static"


def _read(file: Path) -> str:
    return file.read_text("utf-8", errors="replace")


def _of_packages(sources: set[Path]) -> Iterator[tuple[str, str]]:
    for package in metadata.distributions():
        files = [Path(str(file.locate())) for file in package.files or ()]
        # PyInstaller's loader is in the program too.
        is_bundled = package.name.lower() == "pyinstaller" or not sources.isdisjoint(files)
        if is_bundled and package.name != "tapster":
            own = [f for f in files if _LICENCE.search(f.name) and f.suffix not in (".py", ".pyc")]
            text = "\n\n".join(map(_read, own)) or _stated(package.metadata)
            yield f"{package.name} {package.version}", text


def _stated(facts: metadata.PackageMetadata) -> str:
    """For a package that ships no text."""
    named = [*facts.get_all("License-Expression", []), *facts.get_all("License", [])]
    named += [line for line in facts.get_all("Classifier", []) if line.startswith("License")]
    if not named:
        raise SystemExit(f"{facts['Name']} states no licence, so it cannot be bundled.")
    return "\n".join([*named, *facts.get_all("Project-URL", [])])


def _of_python() -> tuple[str, str]:
    """On Windows and Macs, it also covers the libraries that come with Python."""
    folders = (Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix))
    files = [file for folder in folders for file in folder.glob("LICENSE*.txt")]
    return f"Python {sys.version.split()[0]}", _read(files[0])


def _of_the_system(sources: set[Path]) -> Iterator[tuple[str, str]]:
    libraries = {file.resolve().name for file in sources if file.parts[1] in ("lib", "usr")}
    libraries = {f"*/{name}" for name in libraries if ".so" in name}
    if libraries and shutil.which("dpkg"):
        found = subprocess.run(["dpkg", "-S", *libraries], capture_output=True, text=True).stdout
        for name in sorted({line.partition(":")[0] for line in found.splitlines()}):
            yield name, _read(Path("/usr/share/doc", name, "copyright"))


def licences(bundled: Iterable[str]) -> str:
    """`bundled` are the files from which the program is made."""
    sources = {Path(source) for source in bundled if Path(source).is_absolute()}
    scripts = (
        (file.name.removesuffix(".LICENSE.txt"), _read(file)) for file in _STATIC.glob("*.txt")
    )
    texts = [_of_python(), *sorted(_of_packages(sources)), *scripts, *_of_the_system(sources)]
    return "\n\n".join(f"{'=' * 79}\n{name}\n{'=' * 79}\n\n{text.strip()}" for name, text in texts)
