"""One run of the engine's process, as its parent sees it."""

import asyncio
import itertools
import logging
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any, TypeVar

from tapster.native.backend import EventQueue, ReportProgress
from tapster.native.errors import EngineError, TapsterError
from tapster.native.events import Done, Event
from tapster.native.process import messages
from tapster.native.request import EngineRequest

log = logging.getLogger("tapster.engine")

Value = TypeVar("Value")


class EngineDied(EngineError):
    pass


def _cause(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    if -code == signal.SIGKILL:
        return "it was killed, which the system does when memory runs out"
    return f"it crashed ({signal.strsignal(-code)})"


class Child:
    def __init__(self, process: asyncio.subprocess.Process, report: ReportProgress) -> None:
        self._process, self._report = process, report
        self.pid = process.pid
        self.has_finished_a_reply = False
        self._numbers = itertools.count(1)
        self._results: dict[int, asyncio.Future[Any]] = {}
        self._streams: dict[int, EventQueue] = {}
        # Gives the cause once the process has gone.
        self.ended = asyncio.create_task(self._read())

    @classmethod
    async def spawn(cls, report: ReportProgress) -> "Child":
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-P", "-m", "tapster.native.process.worker")
        return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe), report)

    async def _read(self) -> str:
        pipe = self._process.stdout
        assert pipe
        with suppress(asyncio.IncompleteReadError):
            while True:
                (length,) = messages.LENGTH.unpack(await pipe.readexactly(messages.LENGTH.size))
                self._receive(pickle.loads(await pipe.readexactly(length)))
        cause = _cause(await self._process.wait())
        for number in [*self._results]:
            self._receive(messages.Result(number, self._death(cause)))
        for number in [*self._streams]:
            self._deliver(number, self._death(cause))
        return cause

    @staticmethod
    def _death(cause: str) -> EngineDied:
        return EngineDied(f"The engine stopped: {cause}. Send the request again.")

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

    async def call(self, command: messages.Command[Value], number: int | None = None) -> Value:
        if self.ended.done():
            raise self._death(self.ended.result())
        number = number or next(self._numbers)
        self._results[number] = result = asyncio.get_running_loop().create_future()
        self._send(messages.Numbered(number, command))
        value: Value | TapsterError = await result
        if isinstance(value, TapsterError):
            raise value
        return value

    async def start(self, request: EngineRequest) -> "ChildGeneration":
        number = next(self._numbers)
        self._streams[number] = events = EventQueue()
        try:
            prompt_text = await self.call(messages.Start(request), number)
        except BaseException:
            self.cancel(number)
            self._streams.pop(number, None)
            raise
        return ChildGeneration(self, number, events, prompt_text)

    def cancel(self, number: int) -> None:
        if number in self._streams:
            self._send(messages.Cancel(number))

    async def end(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        await asyncio.shield(self.ended)


class ChildGeneration:
    def __init__(self, child: Child, number: int, events: EventQueue, prompt_text: str) -> None:
        self._child, self._number, self._events = child, number, events
        self.prompt_text = prompt_text

    async def next_event(self) -> Event:
        return await self._events.next_event()

    def cancel(self) -> None:
        self._child.cancel(self._number)
