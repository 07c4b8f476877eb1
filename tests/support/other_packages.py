"""Clients and servers whose needs clash with ours, installed apart and once for the machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import quick_suite
from tests.support.work_folder import WORK_DIR, lock_for, made_once


def python_environment(name: str, *requirements: str) -> dict[str, str]:
    """Variables under which this Python finds the packages first."""
    quick_suite.refuse("other packages")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *requirements]
    folder = made_once(
        f"python{sys.version_info.minor}-{name}",
        lambda staged: subprocess.run([*install, "--target", staged], check=True),
    )
    return {"PYTHONPATH": str(folder), "NO_PROXY": "127.0.0.1"}


def run_script(environment: dict[str, str], script: str, *arguments: str) -> str:
    command = [sys.executable, "-c", script, *arguments]
    ran = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    return ran.stdout


def llama_server_program() -> Path:
    """conda-forge's build, which needs no compiling."""
    quick_suite.refuse("micromamba")
    folder = WORK_DIR / "conda-llama.cpp"
    with lock_for(folder.name):
        if not (folder / "bin/llama-server").exists():
            if not (shutil.which("micromamba") or os.environ.get("CI")):
                pytest.skip("llama-server is installed with micromamba, which is missing")
            create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder]
            channel = ["--override-channels", "--channel", "conda-forge"]
            subprocess.run([*create, *channel, "llama.cpp=*=cpu*"], check=True)
    return folder / "bin/llama-server"
