"""A rig whose requests go through the real `Ahead`, on an event loop that its caller turns."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest.mock import patch

from tapster.native.backend import Forgetting, ModelInfo
from tapster.native.errors import TapsterError
from tapster.native.events import Done, Event
from tapster.native.request import EngineRequest
from tapster.proxy.ahead import runner
from tests.support.rig import Reply, Rig


class _AtOnce(ThreadPoolExecutor):
    def submit(self, work: Callable[..., Any], /, *arguments: Any) -> Future:
        done = Future()
        done.set_result(work(*arguments))
        return done


class _Loop(asyncio.SelectorEventLoop):
    def settle(self) -> None:
        """Until every task waits for the engine."""
        self.call_soon(lambda: None)
        while self._ready:
            self.stop()
            self.run_forever()


class _Generation:
    prompt_text = ""

    def __init__(self, reply: Reply, changed: asyncio.Event) -> None:
        self.reply, self._changed, self._read = reply, changed, 0

    def cancel(self) -> None:
        self.reply.job.cancel()

    async def next_event(self) -> Event:
        while self._read == len(self.reply.events):
            await self._changed.wait()
        event, self._read = self.reply.events[self._read], self._read + 1
        if isinstance(event, TapsterError):
            raise event
        return event


class _Backend:
    """Stands in for the pipe to the engine's process."""

    def __init__(self, rig: "AheadRig") -> None:
        self._rig, self.changed = rig, asyncio.Event()
        self.forced: Sequence[int] | None = None
        self.latest: Reply | None = None
        self.sent: list[EngineRequest] = []
        endings = tuple(map(rig.vocabulary.spelling, rig.vocabulary.endings))
        self.info = ModelInfo("", rig.cache.capacity, 1, None, "", "", (), endings)

    async def start(self, request: EngineRequest) -> _Generation:
        self.sent.append(request)
        self.latest = Rig.start(self._rig, request, None if request.background else self.forced)
        return _Generation(self.latest, self.changed)

    async def promote(self, seed: int) -> bool:
        return self._rig.scheduler.promote(seed)

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        return len(self._rig.vocabulary.tokenize(text))

    async def forget(self, forgetting: Forgetting) -> None:
        Rig.forget(self._rig, forgetting.owner, keeps_prefix=forgetting.keeps_prefix)


class AheadRig(Rig):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._loop, self.backend = _Loop(), _Backend(self)
        self._loop.set_default_executor(_AtOnce())
        self.ahead = self._wait_for(self._open())
        self._readers: list[asyncio.Task[None]] = []
        self.callback(self._close)

    async def _open(self) -> runner.Ahead:
        return runner.Ahead(self.backend)

    def _close(self) -> None:
        for task in asyncio.all_tasks(self._loop):
            task.cancel()
        self._loop.settle()
        self._loop.close()

    def _wait_for(self, work: Awaitable[Any]) -> Any:
        task = self._loop.create_task(work)
        self.settle()
        if not task.done():
            self.idle_step()
        return task.result()

    def settle(self) -> None:
        self.backend.changed.set()
        self.backend.changed.clear()
        with patch.object(runner, "GUESS_AFTER_SECONDS", 0):
            self._loop.settle()

    def start(self, request: EngineRequest, forced: Sequence[int] | None = None) -> Reply:
        """Its events are those that the caller gets, also from a reply that was written ahead."""
        self.backend.forced, sent = forced, len(self.backend.sent)
        generation = self._wait_for(self.ahead.start(request))
        reply = object.__new__(Reply)
        if request in self.backend.sent[sent:]:
            vars(reply).update(vars(self.backend.latest))
        reply.events, reply.cancel = [], generation.cancel

        async def read() -> None:
            while not (reply.events and isinstance(reply.events[-1], Done)):
                reply.events.append(await generation.next_event())

        self._readers.append(self._loop.create_task(read()))
        self.settle()
        return reply

    def tell(self, *prompts: str, **fields: Any) -> None:
        self.ahead.tell([EngineRequest(prompt=(prompt,), **fields) for prompt in prompts])
        self.settle()

    def run(self) -> None:
        super().run()
        self.settle()

    def idle_step(self) -> bool:
        sent, has_worked = len(self.backend.sent), super().idle_step()
        self.settle()
        return has_worked or len(self.backend.sent) > sent

    def forget(self, owner: str | None, *, keeps_prefix: bool = False) -> None:
        self._wait_for(self.ahead.forget(Forgetting(owner, keeps_prefix)))
