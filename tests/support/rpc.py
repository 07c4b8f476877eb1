"""RPC servers on loopback, which stand in for GPUs."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.llama_source import llama_library

_SERVE = """
import sys
from pathlib import Path
from tapster.native.libllama import devices, library
from tapster.native.settings import LibrarySpec
library.load(LibrarySpec(Path(sys.argv[1])))
print("at", devices.serve_stand_ins(1), flush=True)
sys.stdin.read()
"""


@contextmanager
def rpc_server(build: Path | None = None) -> Iterator[str]:
    """Gives its address. It serves one client at a time."""
    command = [sys.executable, "-c", _SERVE, build or llama_library().folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield next(line.split()[1] for line in process.stdout if line.startswith("at "))
        finally:
            process.kill()
