"""From nothing to a first reply with no compiler, and the speed of a release-style llama.cpp."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.speed import Client, compare
from tapster.native import pinned
from tests.support.models import smol_model
from tests.support.release import Mirror, packed, release_build, write_table
from tests.support.server import ServerProcess, tapster
from tests.support.work_folder import WORK_DIR

ROOT = Path(__file__).parents[1]
_ARCHIVE = "llama.tar.gz"


def _run(*command: object, env: dict[str, str] | None = None) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=env)


def _path_without_compiler(folder: Path) -> str:
    folder.mkdir()
    (folder / "git").symlink_to(shutil.which("git") or "git")
    return str(folder)


def _install(requirement: object, venv: Path, path: str) -> float:
    """With pip and none of its caches, which is the slowest way that people use."""
    started = time.perf_counter()
    _run(sys.executable, "-m", "venv", venv)
    pip = ("-m", "pip", "install", "--no-cache-dir")
    _run(venv / "bin/python", *pip, requirement, env={**os.environ, "PATH": path})
    return time.perf_counter() - started


def _first_reply(venv: Path, scratch: Path, path: str) -> float:
    release = packed(release_build(all_variants=True))
    (table,) = venv.rglob("tapster/proxy/builds/releases.toml")
    write_table(table, _ARCHIVE, release)
    bare = dict.fromkeys(("CXX", "CMAKE_ARGS", "LLAMA_CPP_LIB_PATH"), "")
    bare |= {"PATH": path, "XDG_CACHE_HOME": str(scratch / "cache"), "NO_PROXY": "127.0.0.1"}
    command = [venv / "bin/tapster", smol_model(), "--data-dir", scratch / "data"]
    with Mirror() as mirror:
        mirror.files[_ARCHIVE] = release
        started = time.perf_counter()
        with ServerProcess([*command, "--llama-mirror", mirror.url], scratch, bare) as server:
            messages = [{"role": "user", "content": "Hello"}]
            server.post("/v1/chat/completions", messages=messages, max_tokens=16)
            return time.perf_counter() - started


def _compiled_for_this_cpu() -> Path:
    """llama-cpp-python's own build, which takes about seven minutes the first time."""
    folder = WORK_DIR / f"{pinned.PACKAGE}-{pinned.PACKAGE_VERSION}-installed"
    if not folder.exists():
        package = f"{pinned.PACKAGE}=={pinned.PACKAGE_VERSION}"
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, package)
    return folder / "llama_cpp" / "lib"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        path, url = _path_without_compiler(scratch / "bin"), f"git+{ROOT.as_uri()}"
        _run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, url)
        (wheel,) = scratch.glob("*.whl")
        print(f"Installing the wheel: {_install(wheel, scratch / 'wheel', path):.0f} s.")
        print(f"Installing the git URL: {_install(url, scratch / 'git', path):.0f} s.")
        print(f"From there to a first reply: {_first_reply(scratch / 'git', scratch, path):.1f} s.")
        (fetched,) = scratch.glob("cache/*/*/test-cpu")
        flags = (smol_model(), "-c", 8192, "--idle-seconds", 0, "--llama-dir")
        with (
            tapster(scratch / "compiled", *flags, _compiled_for_this_cpu()) as compiled,
            tapster(scratch / "fetched", *flags, fetched) as release,
        ):
            print("\n| | compiled for this CPU | release-style | ratio |\n|---|---|---|---|")
            compare("", [Client(compiled), Client(release)], Client.alone, rounds)


if __name__ == "__main__":
    main()
