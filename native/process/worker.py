"""The child: runs an engine for its parent, and exits when its pipe closes."""

import logging
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import BinaryIO

import psutil

from tapster.native.backend import ModelInfo
from tapster.native.embedding.embedder import Embedder
from tapster.native.embeddings import Embedded, EmbedderSpec, EmbeddingRequest
from tapster.native.engine.engine import Engine
from tapster.native.engine.job import Job
from tapster.native.errors import UNEXPLAINED, EngineError, TapsterError
from tapster.native.events import Done, Event, Text
from tapster.native.libllama import library
from tapster.native.loading.fitting import dry_run
from tapster.native.memory import Fit
from tapster.native.process import messages
from tapster.native.request import EngineRequest
from tapster.native.settings import EngineSpec, LibrarySpec, ModelSettings
from tapster.native.stop_signals import STOP_SIGNALS

log = logging.getLogger("tapster.engine")

# Waking the parent takes a core from the model, so tokens that come faster than this go together.
# A reply's first never waits.
_FRAME_SECONDS = 0.05


class _Pipe(logging.Handler):
    """The way to the parent. As a handler, it also carries the log."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file, self._writing = file, threading.Lock()
        # Only the engine's thread touches these.
        self._held: list[tuple[int, Event | TapsterError]] = []
        self._due = 0.0

    def send(self, message: messages.FromEngine) -> None:
        with self._writing, suppress(OSError):
            self._file.write(messages.pack(message))
            self._file.flush()

    def send_event(self, number: int, event: Event | TapsterError, *, may_wait: bool) -> None:
        self._held.append((number, event))
        if not may_wait or time.monotonic() >= self._due:
            self.send(messages.Events(self._held))
            self._held, self._due = [], time.monotonic() + _FRAME_SECONDS

    def send_progress(self, share: float) -> None:
        self.send(messages.LoadProgress(share))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(messages.LogLine(record.levelno, self.format(record)))


class _Stream:
    """One reply. It is listed in `streams` from its start to its last event."""

    def __init__(self, number: int, pipe: _Pipe, streams: dict[int, "_Stream"]) -> None:
        self._number, self._pipe, self._streams = number, pipe, streams
        self._job: Job | None = None
        self._is_cancelled = self._has_text = False

    def attach(self, job: Job) -> None:
        self._job = job
        # A cancel may have overtaken the tokenizing of a long prompt.
        if self._is_cancelled:
            job.cancel()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._job:
            self._job.cancel()

    def append(self, event: Event | TapsterError) -> None:
        if isinstance(event, Done | TapsterError):
            del self._streams[self._number]
            self._job = None
        is_text = isinstance(event, Text)
        self._pipe.send_event(self._number, event, may_wait=is_text and self._has_text)
        self._has_text |= is_text


class _Worker(messages.WorkerCalls):
    _engine: Engine
    _embedder: Embedder

    def __init__(self, pipe: _Pipe) -> None:
        self._pipe = pipe
        self._streams: dict[int, _Stream] = {}
        self._threads = ThreadPoolExecutor(8)

    def receive(self, message: messages.ToEngine) -> None:
        match message:
            case messages.Cancel(number):
                if stream := self._streams.get(number):
                    stream.cancel()
                return
            case messages.Call(_, "start", (number, _)):
                self._streams[number] = _Stream(number, self._pipe, self._streams)
            case messages.Call(_, "load_embedder"):
                _yield_to_the_chat_model()
        self._threads.submit(self._answer, message)

    def _answer(self, call: messages.Call) -> None:
        try:
            callee: messages.WorkerCalls | messages.EngineCalls
            callee = self if hasattr(self, call.name) else self._engine
            value = getattr(callee, call.name)(*call.arguments)
            self._pipe.send(messages.Result(call.number, value))
        except TapsterError as error:
            self._pipe.send(messages.Result(call.number, error))
        except Exception as error:
            # The parent must not be left waiting, whatever it was.
            log.exception("The engine failed.")
            failure = f"The engine failed: {error!r}. {UNEXPLAINED}"
            self._pipe.send(messages.Result(call.number, EngineError(failure)))

    def load(self, spec: EngineSpec, log_level: int) -> ModelInfo:
        _set_log_level(log_level)
        self._engine = Engine(spec, self._pipe.send_progress)
        return self._engine.info

    def start(self, stream: int, request: EngineRequest) -> str:
        """Gives the prompt as the model sees it. The reply's events follow under that number."""
        events = self._streams[stream]
        try:
            job = self._engine.submit(request, events)
        except Exception:
            del self._streams[stream]
            raise
        events.attach(job)
        return self._engine.prompt_text(job)

    def dry_run(self, spec: EngineSpec) -> Fit:
        return dry_run(spec)

    def load_embedder(self, spec: EmbedderSpec, log_level: int) -> None:
        _set_log_level(log_level)
        self._embedder = Embedder(spec)

    def embed(self, request: EmbeddingRequest) -> Embedded:
        return self._embedder.embed(request)

    def load_library(self, spec: LibrarySpec) -> list[str]:
        """Begins a trial. Gives the build's variants that this CPU can run, the best first."""
        library.load(spec)
        return library.cpu_variants(spec.folder)

    def try_cpu(self, settings: ModelSettings) -> None:
        # Imported late, so that a process which runs a model does not hold the GGUF writer.
        from tapster.native.trial.devices import try_device

        try_device(None, settings)

    def try_gpus(self, settings: ModelSettings, backend: str | None) -> None:
        """`backend` is the one that the build was chosen for, which must then find a GPU."""
        from tapster.native.trial.devices import try_gpus

        try_gpus(settings, backend)


def _set_log_level(level: int) -> None:
    logging.getLogger("tapster").setLevel(level)
    library.llama_log.setLevel(min(level, logging.INFO))


def _yield_to_the_chat_model() -> None:
    """On Linux only the threads that start after this get the lower priority."""
    if sys.platform == "win32":
        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(5)


def _exit_on_thread_death(death: threading.ExceptHookArgs) -> None:
    """Without the engine's thread, requests would hang. The parent starts a new process."""
    log.error("The engine's thread has died.", exc_info=death.exc_value)
    os._exit(1)


def main() -> None:
    # Ctrl-C and a service manager signal the whole group; the parent decides how this ends.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Otherwise an abort starts a debugger, which takes long and buries the reason.
    os.environ["GGML_NO_BACKTRACE"] = "1"
    # Whatever C code prints must not land among the pickles.
    pipe = _Pipe(open(os.dup(1), "wb"))  # noqa: SIM115
    os.dup2(2, 1)
    # On Windows, a library that is loading hangs while another thread reads standard input.
    calls = open(os.dup(0), "rb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logging.getLogger("tapster").addHandler(pipe)
    # The parent keeps the last of what is printed, to explain a crash.
    library.llama_log.addHandler(logging.StreamHandler())
    library.llama_log.propagate = False
    _set_log_level(logging.WARNING)
    threading.excepthook = _exit_on_thread_death
    worker = _Worker(pipe)
    try:
        while head := calls.read(messages.LENGTH.size):
            worker.receive(pickle.loads(calls.read(*messages.LENGTH.unpack(head))))
    finally:
        # At once, even in the middle of a load or a step.
        os._exit(0)


if __name__ == "__main__":
    main()
