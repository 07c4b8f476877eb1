"""Clients and servers whose needs clash with ours, installed apart and once for the machine."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.llama_source import WORK_DIR, publish


def python_environment(name: str, *requirements: str) -> dict[str, str]:
    """Variables under which this Python finds the packages first."""
    folder = WORK_DIR / f"python{sys.version_info.minor}-{name}"
    if not folder.exists():
        WORK_DIR.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WORK_DIR) as staging:
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
            subprocess.run([*install, "--target", Path(staging, name), *requirements], check=True)
            publish(Path(staging, name), folder)
    return {"PYTHONPATH": str(folder), "NO_PROXY": "127.0.0.1"}


def run_script(environment: dict[str, str], script: str, *arguments: str) -> str:
    command = [sys.executable, "-c", script, *arguments]
    ran = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    return ran.stdout


def llama_server_program() -> Path:
    """conda-forge's build, which needs no compiling."""
    folder = WORK_DIR / "conda-llama.cpp"
    if not (folder / "bin/llama-server").exists():
        if not (shutil.which("micromamba") or os.environ.get("CI")):
            pytest.skip("llama-server is installed with micromamba, which is missing")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder]
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *channel, "llama.cpp=*=cpu*"], check=True)
    return folder / "bin/llama-server"
