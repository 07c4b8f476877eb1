"""All the replies to one request. They run to their end whether or not anyone reads them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing

from tapster.native.errors import OWN_FAULT, EngineError, TapsterError
from tapster.native.events import Done, Event
from tapster.presets.serving.reply import Reply

log = logging.getLogger(__name__)

# Is told how each reply ended, and the seconds from the request to its first token.
Witness = Callable[[Reply, Done | TapsterError, float | None], object]


class Answer:
    def __init__(self, count: int, model: str, witness: Witness) -> None:
        self.count, self.model = count, model
        self.replies: list[Reply] = []
        self.is_cancelled = False
        self._witness = witness
        self._events: asyncio.Queue[tuple[int, Event] | TapsterError | None] = asyncio.Queue()
        self._running: dict[asyncio.Task[None], Reply] = {}
        self._arrived = time.perf_counter()

    async def begin(
        self,
        coming: AsyncGenerator[Reply],
        window: int,
        arrived: float,
        on_end: Callable[[], object],
    ) -> None:
        """Raises what is wrong with the first replies. Only `window` run at once, so that a
        long batch lets other requests in."""
        self._arrived = arrived
        try:
            await self._fill(coming, window)
        except BaseException:
            self.cancel()
            raise
        finally:
            self.task = asyncio.create_task(self._run(coming, window))
            self.task.add_done_callback(lambda _: on_end())

    async def _fill(self, coming: AsyncIterator[Reply], window: int) -> None:
        while (
            len(self._running) < window and len(self.replies) < self.count and not self.is_cancelled
        ):
            reply = await anext(coming)
            self._running[asyncio.create_task(self._follow(len(self.replies), reply))] = reply
            self.replies.append(reply)
            if self.is_cancelled:
                reply.generation.cancel()

    async def _run(self, coming: AsyncGenerator[Reply], window: int) -> None:
        async with aclosing(coming):
            while self._running:
                ended, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                self._running = {task: r for task, r in self._running.items() if task not in ended}
                try:
                    await self._fill(coming, window)
                except Exception as error:
                    self._fail(error)
        self._events.put_nowait(None)

    async def _follow(self, index: int, reply: Reply) -> None:
        while True:
            try:
                events = await reply.next_events()
            except Exception as error:
                reply.generation.cancel()
                self._witness(reply, self._fail(error), self._waited(reply))
                return
            for event in events:
                self._events.put_nowait((index, event))
                if isinstance(event, Done):
                    self._witness(reply, event, self._waited(reply))
                    return

    def _waited(self, reply: Reply) -> float | None:
        return reply.first_token_at and reply.first_token_at - self._arrived

    def _fail(self, error: Exception) -> TapsterError:
        if not isinstance(error, TapsterError):
            # A fault of our own must still end the reply.
            log.error("A reply failed.", exc_info=error)
            error = EngineError(OWN_FAULT)
        self._events.put_nowait(error)
        self.cancel()
        return error

    async def next_event(self) -> tuple[int, Event] | None:
        """An event and its reply's index, or None at the end. Losing the wait loses no event."""
        item = await self._events.get()
        if isinstance(item, TapsterError):
            raise item
        return item

    def cancel(self) -> None:
        self.is_cancelled = True
        for reply in self._running.values():
            reply.generation.cancel()
