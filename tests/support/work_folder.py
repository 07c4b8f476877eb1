"""What the tests and benchmarks fetch or build once for the machine."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

WORK_DIR = platformdirs.user_cache_path("tapster-bench", False, opinion=False)


def lock_for(name: str) -> FileLock:
    """The tests run in several processes."""
    (WORK_DIR / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(WORK_DIR / "locks" / name)


def made_once(name: str, make: Callable[[Path], object]) -> Path:
    """`make` writes the file or folder that it is given, which one rename then publishes whole."""
    with lock_for(name):
        if not (WORK_DIR / name).exists():
            with tempfile.TemporaryDirectory(dir=WORK_DIR) as staging:
                make(Path(staging, name))
                Path(staging, name).rename(WORK_DIR / name)
    return WORK_DIR / name
