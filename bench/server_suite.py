"""llama-server's own tests, run against Tapster and against the pinned llama-server.

Their model is not on hand, so a tiny random one with its kind of vocabulary stands in. Tests that
expect that model's words fail for both servers, and are not counted.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from bench.peer import program
from tests.support.llama_source import llama_library, llama_source
from tests.support.other_packages import python_environment
from tests.support.scripted_model import write_babbling_model
from tests.support.server import free_port
from tests.support.work_folder import WORK_DIR

_FILES = (
    *("basic", "chat_completion", "compat_anthropic", "compat_oai_responses", "completion"),
    *("ctx_shift", "ignore_eos", "metrics", "security", "template", "tokenize", "tool_call"),
)
# These need other models, a router or tools, or reach beyond loopback.
_LEFT_OUT = (
    *("multiple_addresses", "split_model", "multimodal_model", "local_media", "checkpoint"),
    *("allows_same_origin", "cors_proxy", "test_tools_", "defaults_to_localhost"),
    *("no_cross_origin_header", "embedding"),
)
_PLUGIN = """
import os, utils
utils.ServerPreset.load_all = staticmethod(lambda: None)
start = utils.ServerProcess.start
def start_stand_in(self, timeout_seconds=60):
    self.model_hf_repo = self.model_hf_file = None
    self.model_file, self.n_threads = os.environ["STAND_IN"], 1
    start(self, 60)
utils.ServerProcess.start = start_stand_in
"""


def _passed(server: Path, model: Path, scratch: Path, only: list[str]) -> dict[str, str]:
    """Each test's fault, which is empty if it passed."""
    report, folder = scratch / "report.xml", llama_source() / "tools/server/tests"
    (scratch / "stand_in.py").write_text(_PLUGIN)
    packages = python_environment(
        "llama-server-tests",
        "pytest~=8.3.3",
        "pytest-xdist~=3.6",
        "numpy",
        "openai~=2.14.0",
        "requests",
        "wget",
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(scratch), str(folder), packages["PYTHONPATH"]]),
        "LLAMA_SERVER_BIN_PATH": str(server),
        "LLAMA_SERVER_TEST_PORT_BASE": str(free_port()),
        "LLAMA_CACHE": str(scratch),
        "STAND_IN": str(model),
        "NO_PROXY": "127.0.0.1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "stand_in", "-n", "2", f"--junitxml={report}"]
    command += ["-m", "not slow and not heavy", "-k", " and ".join(f"not {n}" for n in _LEFT_OUT)]
    command += only or [f"unit/test_{name}.py" for name in _FILES]
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    return {
        f"{case.get('classname', '').replace('.', '/')}.py::{case.get('name')}": next(
            (f"{part.tag}: {part.get('message', '')}".splitlines()[0] for part in case), ""
        )
        for case in ElementTree.parse(report).iter("testcase")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="such as unit/test_basic.py; the default is all")
    only = parser.parse_args().tests
    llama_library()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = write_babbling_model(WORK_DIR / "babbling.gguf")
        ours = scratch / "tapster"
        command = f'"{sys.executable}" -m tapster "$@" --data-dir "{scratch}" --cache-disk 0'
        ours.write_text(f"#!/bin/sh\nPYTHONPATH= exec {command}\n")
        ours.chmod(0o755)
        theirs = _passed(program("llama-server"), model, scratch, only)
        faults = _passed(ours, model, scratch, only)
    counted = [test for test, fault in theirs.items() if not fault]
    for test in counted:
        if faults[test]:
            print(f"{test}\n    {faults[test][:200]}")
    passed = sum(not fault for fault in faults.values())
    also = sum(not faults[test] for test in counted)
    print(f"\nOf {len(theirs)} tests, llama-server passes {len(counted)} and Tapster {passed}.")
    print(f"Tapster passes {also} of those that llama-server passes.")


if __name__ == "__main__":
    main()
