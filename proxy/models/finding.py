"""Runs a search for a model's files, which may download them, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tapster.proxy import progress

Found = TypeVar("Found")

_THREAD = "tapster-find-model"


def is_downloading() -> bool:
    return any(thread.name == _THREAD for thread in threading.enumerate())


async def find_apart(find: Callable[[], Found], watch: progress.Watch | None = None) -> Found:
    found: Future[Found] = Future()
    found.set_running_or_notify_cancel()

    def run() -> None:
        progress.watch.set(watch)
        try:
            found.set_result(find())
        except Exception as error:
            found.set_exception(error)

    # A download cannot be interrupted, and a pool's thread would hold up the exit.
    threading.Thread(target=run, name=_THREAD, daemon=True).start()
    return await asyncio.wrap_future(found)
