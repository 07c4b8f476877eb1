"""Keeps the terminal and the page from falling silent during long work."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tapster.native.errors import StartupError

log = logging.getLogger(__name__)

QUIET_SECONDS = 10.0


class Stopped(StartupError):
    pass


@dataclass
class Watch:
    """What a thread's long work is doing, and a way to stop it."""

    work: str = ""
    share: float | None = None
    stop: threading.Event = field(default_factory=threading.Event)


watch = ContextVar[Watch | None]("watch", default=None)


def pause(seconds: float = 0) -> None:
    """Raises `Stopped` as soon as the work's watcher asks for that."""
    if (watch.get() or Watch()).stop.wait(seconds):
        raise Stopped("It was stopped.")


def _tell(work: str, share: float | None = None) -> None:
    if watcher := watch.get():
        watcher.work, watcher.share = work, share


@contextmanager
def _repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    over = threading.Event()

    def repeat() -> None:
        while not over.wait(seconds):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def reporting(work: str, state: Callable[[], str] = lambda: "") -> AbstractContextManager[None]:
    """Logs a line now and then for as long as the block runs. Short work logs nothing."""
    began = time.monotonic()
    _tell(work)

    def report() -> None:
        done = f"{text} after " if (text := state()) else ""
        log.info("%s: %s%.0f s so far.", work, done, time.monotonic() - began)

    return _repeating(report, QUIET_SECONDS)


@contextmanager
def progress_bar(work: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to tell how much is done, and of how much. A file gets lines, not a bar."""
    # Imported late, so that a server with nothing to fetch does not hold it.
    from tqdm import tqdm

    bar: tqdm[Any] | None = None
    share = ""

    def show(done: int, total: int) -> None:
        nonlocal bar, share
        share = f"{100 * done // max(total, done, 1)}%"
        _tell(work, done / max(total, done, 1))
        if unit == "B":
            pause()
        if sys.stderr.isatty():
            if bar is None:
                lines.close()
                bar = tqdm(desc=work, initial=done, total=total, unit=unit, unit_scale=unit == "B")
                cleanup.enter_context(bar)
                # Its clock goes on while one large file compiles, or a connection stalls.
                cleanup.enter_context(_repeating(bar.refresh, 1))
            bar.update(done - bar.n)

    with ExitStack() as lines, ExitStack() as cleanup:
        lines.enter_context(reporting(work, lambda: share))
        yield show
