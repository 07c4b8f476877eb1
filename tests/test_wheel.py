"""A wheel built from the checkout holds all that the command needs, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.apis import ask
from tests.support.server import ServerProcess
from tests.support.site import OpenChat

ROOT = Path(__file__).parents[1]
FOLDERS = ("native", "presets", "proxy", "webui", "cli", "package_root")


def test_an_installed_wheel_serves_a_chat_and_the_page(tiny_model, tmp_path):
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
    with ServerProcess(command, tmp_path, {"PYTHONPATH": str(installed)}) as server:
        assert ask(server, "chat", "Hi", max_tokens=2, ignore_eos=True).timings["predicted_n"] == 2
        assert "bars the door" in OpenChat.start(server, "pell-hartwick").page
        assert server.client.get("/ui/static/page.css").status_code == 200
