"""Puts a finished file or folder in its place."""

import os
import time
from contextlib import suppress
from pathlib import Path

# Windows refuses while anyone has the old one open, as a virus scanner or an editor briefly may.
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)


def move_into_place(finished: Path, target: Path) -> None:
    for pause in _PAUSES:
        with suppress(PermissionError):
            os.replace(finished, target)
            return
        time.sleep(pause)
    os.replace(finished, target)
