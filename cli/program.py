"""Where the program that needs no Python starts, and so do its helper processes."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

_FAILURE = "Tapster could not start.\n\n{}\n"


def _tell(message: str) -> None:
    from tapster.cli.browser import open_in_browser

    if not sys.stderr.isatty() or sys.platform == "win32":
        file = Path(tempfile.mkdtemp(prefix="tapster-"), "Tapster could not start.txt")
        file.write_text(_FAILURE.format(message), "utf-8-sig", errors="backslashreplace")
        open_in_browser(file.as_uri()).join()


def run() -> int:
    match sys.argv:
        # Tapster starts its helpers as it would with Python.
        case [_, "-P", "-m", module, *arguments] if module.startswith("tapster."):
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__")
            return 0
    # On Windows, a program with no console has neither.
    sys.stdout, sys.stderr = (
        stream or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        for stream in (sys.stdout, sys.stderr)
    )
    # Imported late, so that a helper holds only its own part of Tapster.
    from tapster.cli.main import main

    return main(tell=_tell)


if __name__ == "__main__":
    sys.exit(run())
