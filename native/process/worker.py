"""The child: runs an engine for its parent, and exits when its pipe closes."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from tapster.native.backend import ModelInfo
from tapster.native.errors import EngineError, TapsterError
from tapster.native.events import Done, Event, Text
from tapster.native.process import wire
from tapster.native.request import Request
from tapster.native.settings import EngineSpec

if TYPE_CHECKING:
    from tapster.native.engine import Engine
    from tapster.native.job import Job

log = logging.getLogger("tapster.engine")

# Waking the parent takes a core from the model, so tokens that come faster than this go together.
# A reply's first never waits.
_FRAME_SECONDS = 0.05


class _Worker(logging.Handler):
    _engine: "Engine"

    def __init__(self, pipe: BinaryIO) -> None:
        super().__init__()
        self._pipe, self._writing = pipe, threading.Lock()
        # Listed from the moment they come, as a cancel may overtake a long prompt's tokenizing.
        self._jobs: dict[int, Future[Job]] = {}
        self._threads = ThreadPoolExecutor(8)
        # Only the engine's thread touches these.
        self._held: list[tuple[int, Event | TapsterError]] = []
        self._due = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", record.levelno, self.format(record))

    def _send(self, kind: str, number: int, value: object) -> None:
        with self._writing, suppress(OSError):
            self._pipe.write(wire.pack(kind, number, value))
            self._pipe.flush()

    def take(self, note: wire.Note) -> None:
        if note.kind == "cancel":
            if job := self._jobs.get(note.number):
                job.add_done_callback(lambda started: started.result().cancel())
            return
        if note.kind == "start":
            self._jobs[note.number] = Future()
            work = partial(self._start, note.number, *note.value)
        else:
            work = partial(
                getattr(self if note.kind == "load" else self._engine, note.kind), *note.value
            )
        self._threads.submit(self._answer, note.number, work)

    def _answer(self, number: int, work: Callable[[], Any]) -> None:
        try:
            self._send("answer", number, work())
        except TapsterError as error:
            self._send("answer", number, error)
        except Exception as error:
            # The parent must not be left waiting, whatever it was.
            log.exception("The engine failed.")
            self._send("answer", number, EngineError(f"The engine failed: {error!r}"))

    def load(self, spec: EngineSpec, log_level: int) -> ModelInfo:
        logging.getLogger("tapster").setLevel(log_level)
        # Imported late: loading libllama may fail, and the parent must learn why.
        from tapster.native.engine import Engine

        self._engine = Engine(spec, partial(self._send, "progress", 0))
        return self._engine.info

    def _start(self, number: int, request: Request) -> str:
        has_written = False

        def emit(event: Event | TapsterError) -> None:
            nonlocal has_written
            if isinstance(event, Done | TapsterError):
                self._jobs.pop(number, None)
            self._held.append((number, event))
            if not (has_written and isinstance(event, Text)) or time.monotonic() >= self._due:
                self._send("events", 0, self._held)
                self._held, self._due = [], time.monotonic() + _FRAME_SECONDS
            has_written |= isinstance(event, Text)

        started = self._jobs[number]
        try:
            started.set_result(job := self._engine.submit(request, emit))
        except Exception:
            del self._jobs[number]
            raise
        return b"".join(self._engine.pieces(job.prompt.tokens.tolist())).decode(errors="replace")


def main() -> None:
    # Ctrl-C and a service manager signal the whole group; the parent decides how this ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Whatever C code prints must not land among the pickles.
    worker = _Worker(open(os.dup(1), "wb"))  # noqa: SIM115
    os.dup2(2, 1)
    # On Windows, a library that is loading hangs while another thread reads standard input.
    calls = open(os.dup(0), "rb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logging.getLogger("tapster").addHandler(worker)
    try:
        while head := calls.read(wire.LENGTH.size):
            worker.take(wire.unpack(calls.read(*wire.LENGTH.unpack(head))))
    finally:
        # At once, even in the middle of a load or a step.
        os._exit(0)


if __name__ == "__main__":
    main()
