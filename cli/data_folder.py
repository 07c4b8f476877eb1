"""Claims the data folder, whose disk cache and chats only one Tapster may write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK_NAME = "tapster.lock"


def is_claimed(folder: Path) -> bool:
    try:
        if folder.is_dir():
            with FileLock(folder / _LOCK_NAME, blocking=False):
                pass
    except Timeout:
        return True
    except OSError:
        return False
    return False


@contextmanager
def claim(folder: Path) -> Iterator[str | None]:
    """Gives the reason if the folder cannot be written. The APIs work without it."""
    lock, problem = FileLock(folder / _LOCK_NAME), None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        problem = (
            f"Another Tapster is using {folder}. Stop it, or give this one its own --data-dir."
        )
    except OSError as error:
        problem = f"{folder} cannot be written ({error.strerror}). Choose a writable --data-dir."
    try:
        yield problem
    finally:
        lock.release()
