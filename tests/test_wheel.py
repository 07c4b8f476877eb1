"""A wheel built from the checkout holds all that the command needs, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.apis import ask
from tests.support.release import Mirror, packed, release_build, write_table
from tests.support.server import ServerProcess
from tests.support.site import OpenChat

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
FOLDERS = ("native", "presets", "proxy", "webui", "cli", "package_root")


def test_an_installed_wheel_fetches_llama_cpp_and_serves_a_chat_and_the_page_with_no_compiler(
    tiny_model, tmp_path
):
    # Built from a copy, so that no earlier build's files can slip in.
    source, installed = tmp_path / "source", tmp_path / "installed"
    for folder in FOLDERS:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    sources = {
        f"tapster/{p.relative_to(source).as_posix()}".replace("package_root/", "")
        for p in source.rglob("*")
        if p.is_file()
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", installed, wheel], check=True)

    with zipfile.ZipFile(wheel) as archive:
        assert sources <= set(archive.namelist())
    (script,) = installed.glob("*/tapster*")
    command = [script, "--data-dir", tmp_path / "data", "-m", tiny_model(), "-t", 1]
    assert wheel.name.endswith("-py3-none-any.whl")
    release = packed(release_build())
    write_table(installed / "tapster/proxy/builds/releases.toml", "llama.tar.gz", release)
    bare = dict.fromkeys(("PATH", "CXX", "CMAKE_ARGS", "LLAMA_CPP_LIB_PATH"), "") | {
        "NO_PROXY": "127.0.0.1"
    }
    bare |= {"PYTHONPATH": str(installed), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    with Mirror() as mirror, ExitStack() as running:
        mirror.files["llama.tar.gz"] = release
        server = running.enter_context(
            ServerProcess([*command, "--llama-mirror", mirror.url], tmp_path, bare)
        )
        assert "Using llama.cpp b12651: the test-cpu build" in server.log
        assert ask(server, "chat", "Hi", max_tokens=2, ignore_eos=True).timings["predicted_n"] == 2
        assert "bars the door" in OpenChat.start(server, "pell-hartwick").page
        assert server.client.get("/ui/static/page.css").status_code == 200
