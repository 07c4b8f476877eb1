"""Builds the program for this system into dist/, and packs it.

uv run --group program python -m program
"""

import argparse
import platform
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import PyInstaller.__main__


def build(target: Path) -> Path:
    """Gives the folder that holds the program."""
    with tempfile.TemporaryDirectory() as work:
        spec = Path(__file__).with_name("tapster.spec")
        options = ["--noconfirm", "--log-level", "WARN", "--distpath", target, "--workpath", work]
        PyInstaller.__main__.run([*map(str, options), str(spec)])
    return target / ("Tapster.app" if sys.platform == "darwin" else "Tapster")


def pack(folder: Path) -> str:
    system = {"Darwin": "macos"}.get(platform.system(), platform.system().lower())
    name = f"tapster-{version('tapster')}-{system}-{platform.machine().lower()}"
    # A zip would lose the links and the right to run.
    form = "zip" if sys.platform == "win32" else "gztar"
    return shutil.make_archive(str(folder.with_name(name)), form, folder.parent, folder.name)


def size_of(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, default=Path("dist"), metavar="FOLDER")
    parser.add_argument("--no-archive", action="store_true")
    options = parser.parse_args()
    built = build(options.into)
    print(f"{built}: {size_of(built) / 10**6:.1f} MB")
    if not options.no_archive:
        print(pack(built))
