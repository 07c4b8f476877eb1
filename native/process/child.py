"""One run of the engine's process, as its parent sees it."""

import asyncio
import itertools
import logging
import signal
import sys
from contextlib import suppress
from typing import Any

from tapster.native.backend import EventQueue, Report
from tapster.native.errors import EngineError, TapsterError
from tapster.native.events import Done, Event
from tapster.native.process import wire
from tapster.native.request import Request

log = logging.getLogger("tapster.engine")


class EngineDied(EngineError):
    pass


def _cause(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    if -code == signal.SIGKILL:
        return "it was killed, which the system does when memory runs out"
    return f"it crashed ({signal.strsignal(-code)})"


class Child:
    def __init__(self, process: asyncio.subprocess.Process, report: Report) -> None:
        self._process, self._report = process, report
        self.pid = process.pid
        self.has_finished_a_reply = False
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._streams: dict[int, EventQueue] = {}
        # Gives the cause once the process has gone.
        self.ended = asyncio.create_task(self._read())

    @classmethod
    async def spawn(cls, report: Report) -> "Child":
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-P", "-m", "tapster.native.process.worker")
        return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe), report)

    async def _read(self) -> str:
        pipe = self._process.stdout
        assert pipe
        with suppress(asyncio.IncompleteReadError):
            while True:
                (length,) = wire.LENGTH.unpack(await pipe.readexactly(wire.LENGTH.size))
                self._take(wire.unpack(await pipe.readexactly(length)))
        cause = _cause(await self._process.wait())
        for number in [*self._answers]:
            self._take(wire.Note("answer", number, self._death(cause)))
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

    def _take(self, note: wire.Note) -> None:
        if note.kind == "events":
            for number, event in note.value:
                self._deliver(number, event)
        elif note.kind == "answer":
            if not (answer := self._answers.pop(note.number)).cancelled():
                answer.set_result(note.value)
        elif note.kind == "log":
            log.log(note.number, "%s", note.value)
        elif note.kind == "progress":
            self._report(note.value)

    def _write(self, kind: str, number: int, arguments: tuple[object, ...]) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(wire.pack(kind, number, arguments))

    async def call(self, method: str, *arguments: object, number: int | None = None) -> Any:
        if self.ended.done():
            raise self._death(self.ended.result())
        number = number or next(self._numbers)
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        self._write(method, number, arguments)
        if isinstance(result := await answer, TapsterError):
            raise result
        return result

    async def start(self, request: Request) -> "ChildGeneration":
        number = next(self._numbers)
        self._streams[number] = events = EventQueue()
        try:
            prompt_text = await self.call("start", request, number=number)
        except BaseException:
            self.cancel(number)
            self._streams.pop(number, None)
            raise
        return ChildGeneration(self, number, events, prompt_text)

    def cancel(self, number: int) -> None:
        if number in self._streams:
            self._write("cancel", number, ())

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
