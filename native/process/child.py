"""One run of the engine's process, as its parent sees it."""

import asyncio
import itertools
import logging
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from tapster.native.backend import EventQueue, Generation, ReportProgress
from tapster.native.errors import EngineError, TapsterError
from tapster.native.events import Done, Event
from tapster.native.process import messages
from tapster.native.process.exits import Exit, explain_exit, last_words_log
from tapster.native.request import EngineRequest

log = logging.getLogger("tapster.engine")

Value = TypeVar("Value")
Arguments = TypeVarTuple("Arguments")

_LAST_WORDS_BYTES = 2**15
# Closing the console would end a process that shares it before the cache is written.
_OWN_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)


class EngineDied(EngineError):
    pass


class _Reply(EventQueue):
    def __init__(self, cancel: Callable[[], None]) -> None:
        super().__init__()
        self.cancel, self.prompt_text = cancel, ""


class Child:
    def __init__(self, process: asyncio.subprocess.Process, report: ReportProgress) -> None:
        self._process, self._report = process, report
        self.pid = process.pid
        self.has_finished_a_reply = False
        self._numbers = itertools.count(1)
        self._results: dict[int, asyncio.Future[Any]] = {}
        self._streams: dict[int, EventQueue] = {}
        self._last_words = b""
        self._is_dismissed = False
        # Gives the cause once the process has gone.
        self.ended = asyncio.create_task(self._read())

    @classmethod
    async def spawn(cls, report: ReportProgress) -> "Child":
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-P", "-m", "tapster.native.process.worker")
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, creationflags=_OWN_CONSOLE
        )
        return cls(process, report)

    async def _listen(self) -> None:
        assert self._process.stderr
        while printed := await self._process.stderr.read(_LAST_WORDS_BYTES):
            log.debug("%s", printed.decode(errors="replace").rstrip())
            self._last_words = (self._last_words + printed)[-_LAST_WORDS_BYTES:]

    def log_last_words(self) -> None:
        last_words_log.debug("The engine printed:\n%s", self._last_words.decode(errors="replace"))

    async def _read(self) -> Exit:
        listening = asyncio.create_task(self._listen())
        pipe = self._process.stdout
        assert pipe
        with suppress(asyncio.IncompleteReadError):
            while True:
                (length,) = messages.LENGTH.unpack(await pipe.readexactly(messages.LENGTH.size))
                self._receive(pickle.loads(await pipe.readexactly(length)))
        await listening
        cause = explain_exit(await self._process.wait(), self._last_words.decode(errors="replace"))
        if not self._is_dismissed:
            self.log_last_words()
        for number in [*self._results]:
            self._receive(messages.Result(number, self._death(cause)))
        for number in [*self._streams]:
            self._deliver(number, self._death(cause))
        return cause

    @staticmethod
    def _death(cause: Exit) -> EngineDied:
        return EngineDied(f"The engine stopped: {cause.cause}. Send the request again.")

    def _deliver(self, number: int, event: Event | TapsterError) -> None:
        if number in self._streams:
            self._streams[number].put_nowait(event)
            self.has_finished_a_reply |= isinstance(event, Done)
            if isinstance(event, Done | TapsterError):
                del self._streams[number]

    def _receive(self, message: messages.FromEngine) -> None:
        match message:
            case messages.Events(numbered):
                for number, event in numbered:
                    self._deliver(number, event)
            case messages.Result(number, value):
                if not (result := self._results.pop(number)).cancelled():
                    result.set_result(value)
            case messages.LogLine(level, text):
                log.log(level, "%s", text)
            case messages.LoadProgress(share):
                self._report(share)

    def _send(self, message: messages.ToEngine) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(messages.pack(message))

    async def call(
        self, method: Callable[[Any, *Arguments], Value], *arguments: *Arguments
    ) -> Value:
        """`method` is one of `WorkerCalls` or `EngineCalls`."""
        if self.ended.done():
            raise self._death(self.ended.result())
        number = next(self._numbers)
        self._results[number] = result = asyncio.get_running_loop().create_future()
        self._send(messages.Call(number, method.__name__, arguments))
        value: Value | TapsterError = await result
        if isinstance(value, TapsterError):
            raise value
        return value

    async def prepare(
        self, doing: str, method: Callable[[Any, *Arguments], Value], *arguments: *Arguments
    ) -> Value:
        """For work before the first request. After a failure the process is gone."""
        try:
            return await self.call(method, *arguments)
        except EngineDied as error:
            cause = await self.ended
            raise cause.error(f"The engine stopped while it {doing}: {cause}") from error
        except BaseException as error:
            await self.end()
            if isinstance(error, TapsterError):
                self.log_last_words()
            raise

    async def start(self, request: EngineRequest) -> Generation:
        number = next(self._numbers)
        self._streams[number] = reply = _Reply(partial(self._cancel, number))
        try:
            reply.prompt_text = await self.call(messages.WorkerCalls.start, number, request)
        except BaseException:
            reply.cancel()
            self._streams.pop(number, None)
            raise
        return reply

    def _cancel(self, number: int) -> None:
        if number in self._streams:
            self._send(messages.Cancel(number))

    async def end(self) -> None:
        assert self._process.stdin
        self._is_dismissed = True
        self._process.stdin.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        await asyncio.shield(self.ended)
