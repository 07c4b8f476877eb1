"""`--clear-cache`, which also has a running server forget the chats that it holds in memory."""

import time
from pathlib import Path

from tapster.cli import data_folder
from tapster.native.cache.disk.file_names import clear_folder, folder_size
from tapster.native.errors import StartupError
from tapster.proxy.config import Config
from tapster.proxy.serving.janitor import FORGET_NAME

# The engine first finishes its step, and any write to the disk.
_WAIT_SECONDS = 120


def _ask_server(wish: Path, data_dir: Path) -> None:
    wish.parent.mkdir(mode=0o700, exist_ok=True)
    wish.touch()
    deadline = time.monotonic() + _WAIT_SECONDS
    while wish.exists() and data_folder.is_claimed(data_dir):
        if time.monotonic() > deadline:
            raise TimeoutError("the running Tapster does not answer. Stop it, and try again")
        time.sleep(0.1)
    wish.unlink(missing_ok=True)


def clear_cache(config: Config) -> None:
    folder = config.cache_folder
    try:
        size = folder_size(folder)
        if data_folder.is_claimed(config.data_dir):
            _ask_server(folder / FORGET_NAME, config.data_dir)
            print("The running Tapster has forgotten its cached chats.")
        clear_folder(folder)
    except OSError as error:
        raise StartupError(f"The disk cache was not cleared: {error}.") from error
    print(f"Freed {size / 2**20:.1f} MiB in {folder}.")
