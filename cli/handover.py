"""How a second start of the program hands its model to the one that is running.

It goes through a file that only this user can write, since no request may name a path.
"""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from tapster.native.errors import StartupError
from tapster.native.replacing import move_into_place
from tapster.proxy.config import Config, ModelEntry
from tapster.proxy.serving.model_library import ModelLibrary

_ASK, _ANSWER = "second-start.json", "address.txt"
_LOOK_SECONDS, _WAIT_SECONDS = 0.25, 30


def _write(file: Path, text: str) -> None:
    partial = file.with_suffix(f".{os.getpid()}")
    partial.touch(mode=0o600)
    partial.write_text(text, "utf-8")
    move_into_place(partial, file)


def send(config: Config) -> str:
    """Gives the address to open, once the running Tapster has taken the model, if there is one."""
    entry, ask = config.models[0], config.data_dir / _ASK
    if entry.model and os.path.exists(entry.model):
        entry = entry.model_copy(update={"model": os.path.abspath(entry.model)})
    _write(ask, entry.model_dump_json(exclude_unset=True))
    deadline = time.monotonic() + _WAIT_SECONDS
    while ask.exists():
        if time.monotonic() > deadline:
            ask.unlink(missing_ok=True)
            raise StartupError("Tapster is still stopping, or it hangs. Try again in a moment.")
        time.sleep(0.05)
    return (config.data_dir / _ANSWER).read_text("utf-8") + ("/ui/models" if entry.model else "/")


def _take(folder: Path, url: str) -> ModelEntry | None:
    with suppress(OSError):
        asked = (folder / _ASK).read_bytes()
        _write(folder / _ANSWER, url)
        (folder / _ASK).unlink()
        with suppress(ValueError):
            return ModelEntry.model_validate_json(asked)
    return None


async def receive(library: ModelLibrary, url: str) -> None:
    while True:
        entry = await asyncio.to_thread(_take, library.config.data_dir, url)
        if entry and entry.model:
            own = {key: getattr(entry, key) for key in entry.model_fields_set - {"model"}}
            known = library.entry_for(Path(entry.model))
            model = entry.model if known.model == str(Path(entry.model)) else known.model
            library.manager.choose(known.model_copy(update=own | {"model": model}), "it was opened")
        await asyncio.sleep(_LOOK_SECONDS)
