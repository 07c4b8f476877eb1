"""Starts a local model's requests, and sends it one background request at a time between them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakSet

from tapster.native.backend import Forgetting, Generation
from tapster.native.errors import TapsterError
from tapster.native.events import Done, Event, Progress, Text
from tapster.native.process.supervisor import LocalBackend
from tapster.native.request import Background, EngineRequest
from tapster.proxy.ahead.agenda import MOST_OWNERS, Agenda, Errand, for_reading
from tapster.proxy.ahead.spare import Spare
from tapster.proxy.ahead.typed import goes_on_from

log = logging.getLogger(__name__)

# Group chats and scripts send their next request at once.
GUESS_AFTER_SECONDS = 0.1
# A prompt that is out of date may be read for this long. Most of it will be of use.
_STALE_SECONDS = 1
# But its last tokens are the template's end, which the newer prompt has in another place.
_LAST_TOKENS = 16


@dataclass(frozen=True)
class _Step:
    """The engine's present step in a told prompt."""

    request: EngineRequest
    generation: Generation
    tokens_left: int
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def is_wasted_by(self, newer: Sequence[EngineRequest]) -> bool:
        is_of_use = any(goes_on_from(self.request, each) for each in newer)
        is_replaced = newer[0].owner == self.request.owner
        return is_replaced and not is_of_use and self.tokens_left <= _LAST_TOKENS


class _Asked:
    """A reply that somebody waits for."""

    generation: Generation

    def __init__(self, request: EngineRequest, on_end: Callable[["_Asked"], None]) -> None:
        self.request, self._on_end = request, on_end
        self.texts: list[str] = []
        self.is_forgotten = False

    @property
    def prompt_text(self) -> str:
        return self.generation.prompt_text

    def cancel(self) -> None:
        self.generation.cancel()

    async def next_event(self) -> Event:
        try:
            event = await self.generation.next_event()
        except TapsterError:
            self.is_forgotten = True
            self._on_end(self)
            raise
        if isinstance(event, Text):
            self.texts.append(event.text)
        elif isinstance(event, Done):
            self._on_end(self)
        return event


class Ahead:
    def __init__(self, backend: LocalBackend) -> None:
        self._backend, self.agenda = backend, Agenda(backend)
        # Weak, so that a reply which nobody reads to its end holds nothing up.
        self._asked: WeakSet[_Asked] = WeakSet()
        self._told: dict[str, Sequence[EngineRequest]] = {}
        self._changed, self._sending = asyncio.Event(), asyncio.Lock()
        self._optional: tuple[Errand, Generation] | None = None
        self._step: _Step | None = None
        self._task = asyncio.create_task(self._work())

    async def start(self, request: EngineRequest) -> Generation:
        self._asked.add(asked := _Asked(request, self._end))
        self._told.pop(request.owner, None)
        self._changed.set()
        spare = self.agenda.take_spare(request)
        try:
            # A step that is broken off is lost, and this request would only do it again.
            if self._step and goes_on_from(self._step.request, request):
                await self._step.ended.wait()
            if spare and await self._backend.promote(spare.seed):
                self.agenda.used["swipe"] += 1
                asked.generation = spare
            else:
                asked.generation = await self._backend.start(request)
        except BaseException:
            if spare:
                spare.cancel()
            asked.is_forgotten = True
            self._end(asked)
            raise
        return asked

    def _end(self, asked: _Asked) -> None:
        self._asked.discard(asked)
        if not asked.is_forgotten:
            self.agenda.record(asked.request, "".join(asked.texts))
        self._changed.set()

    def tell(self, requests: Sequence[EngineRequest]) -> None:
        """One of these will be their owner's next request. They replace those told before."""
        owner = requests[0].owner
        if (requests[0].cache_mode or self._backend.info.cache_mode) == "off":
            return
        self._told.pop(owner, None)
        self._told[owner] = requests
        if len(self._told) > MOST_OWNERS:
            del self._told[next(iter(self._told))]
        self.agenda.note_told(owner)
        if self._step and self._step.is_wasted_by(requests):
            self._step.generation.cancel()
        self._interrupt()

    def _interrupt(self) -> None:
        self._changed.set()
        match self._optional:
            case Spare(is_taken=True), _:
                pass
            case _, generation:
                generation.cancel()

    async def forget(self, forgetting: Forgetting) -> None:
        self._told = {o: told for o, told in self._told.items() if not forgetting.covers(o)}
        for asked in self._asked:
            asked.is_forgotten |= forgetting.covers(asked.request.owner)
        self.agenda.forget(forgetting)
        # A request that is on its way must not arrive after the engine has forgotten.
        async with self._sending:
            self._changed.set()
        await self._backend.forget(forgetting)

    async def _work(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            try:
                await self._read_told()
                await self._run_errands()
            except Exception:
                log.exception("Working ahead failed.")

    async def _read_told(self) -> None:
        if self._asked or not self._told:
            return
        owner, requests = next(iter(self._told.items()))
        for number, request in enumerate(requests):
            # Newer text waits until each has had its turn, unless the choice has narrowed.
            if self._asked or len(self._told.get(owner, ())) < len(requests):
                return
            background = Background(need="likely" if number else "certain")
            await self._send(for_reading(request, background))
        if self._told.get(owner) is requests and not self._asked:
            del self._told[owner]
        self._changed.set()

    async def _run_errands(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), GUESS_AFTER_SECONDS)
        while not (self._changed.is_set() or self._asked):
            errand = None
            # Whatever is wrong will be shown to the request that it stands for.
            with suppress(TapsterError):
                errand = await self.agenda.next_errand()
            if errand is None or self._changed.is_set():
                return
            done = await self._send(errand, is_optional=True)
            is_done = done is not None and done.finish != "cancelled"
            if is_done or not self._changed.is_set():
                was_spliced = done is not None and done.usage.moved_tokens > 0
                self.agenda.tick_off(errand, is_done=is_done, was_spliced=was_spliced)

    async def _send(self, errand: Errand, *, is_optional: bool = False) -> Done | None:
        """None if it failed."""
        spare, request = (
            (errand, errand.in_background) if isinstance(errand, Spare) else (None, errand)
        )
        try:
            async with self._sending:
                generation = await self._backend.start(request)
            if spare:
                spare.begin(generation)
            self._optional = (errand, generation) if is_optional else None
            if self._changed.is_set() and is_optional:
                generation.cancel()
            while True:
                event = await generation.next_event()
                if isinstance(event, Progress):
                    if not is_optional:
                        self._take_step(_Step(request, generation, event.total - event.processed))
                    if event.seconds > _STALE_SECONDS and self._changed.is_set() and not spare:
                        generation.cancel()
                elif spare:
                    spare.events.put_nowait(event)
                if isinstance(event, Done):
                    return event
        except TapsterError as error:
            if spare:
                spare.events.put_nowait(error)
            return None
        finally:
            self._optional = None
            self._take_step(None)

    def _take_step(self, step: _Step | None) -> None:
        if self._step:
            self._step.ended.set()
        self._step = step

    def close(self) -> None:
        self._task.cancel()
