"""All the replies to one call. They run to their end whether or not anyone reads them."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from tapster.native.errors import OWN_FAULT, EngineError, TapsterError
from tapster.native.events import Done, Event
from tapster.proxy.serving.history import History, Origin
from tapster.proxy.serving.reply import Reply

log = logging.getLogger(__name__)

_QUIET_SECONDS = 5


class Completion:
    def __init__(
        self, upcoming: AsyncGenerator[Reply], count: int, origin: Origin, history: History
    ) -> None:
        """Each reply is started when it is taken from `upcoming`."""
        self._upcoming, self._origin, self._history = upcoming, origin, history
        self.count, self.model, self.owner = count, origin.model, origin.owner
        self.replies: list[Reply] = []
        self.finished = asyncio.Event()
        self._is_cancelled = False
        self._events: asyncio.Queue[tuple[int, Event] | TapsterError | None] = asyncio.Queue()
        self._running: dict[asyncio.Task[None], Reply] = {}

    @property
    def has_logprobs(self) -> bool:
        return self.replies[0].request.logprobs is not None

    @property
    def writing(self) -> int:
        return sum(not reply.is_queued for reply in self._running.values())

    async def start_replies(self, window: int) -> None:
        """Only `window` run at once, so that a long batch lets other requests in."""
        while (
            len(self._running) < window
            and len(self.replies) < self.count
            and not self._is_cancelled
        ):
            reply = await anext(self._upcoming)
            self._running[asyncio.create_task(self._follow(len(self.replies), reply))] = reply
            self.replies.append(reply)
            if self._is_cancelled:
                reply.cancel()

    async def run(self, window: int) -> None:
        """Starts another reply whenever one ends, and returns after the last."""
        async with aclosing(self._upcoming):
            while self._running:
                ended, _ = await asyncio.wait(
                    self._running, timeout=_QUIET_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if not ended:
                    self._report_progress()
                for task in ended:
                    del self._running[task]
                try:
                    await self.start_replies(window)
                except Exception as error:
                    self._history.record_refusal(self._origin, self._fail(error), None)
        self._events.put_nowait(None)

    def _report_progress(self) -> None:
        if state := next(filter(None, (reply.reading for reply in self._running.values())), None):
            log.info("Reading a prompt: %s.", state)

    async def _follow(self, index: int, reply: Reply) -> None:
        while True:
            try:
                events = await reply.next_events()
            except Exception as error:
                self._history.record(self._origin, reply, self._fail(error))
                return
            for event in events:
                self._events.put_nowait((index, event))
                if isinstance(event, Done):
                    self._history.record(self._origin, reply, event)
                    return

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

    def forget_prompts(self) -> None:
        self._origin = replace(self._origin, is_forgotten=True)

    def cancel(self) -> None:
        self._is_cancelled = True
        for reply in self._running.values():
            reply.cancel()
