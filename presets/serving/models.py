"""The configured models. A local one is loaded on demand, in place of the one in memory."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from tapster.native.errors import (
    SHUTTING_DOWN,
    RequestError,
    StartupError,
    TapsterError,
    Unavailable,
)
from tapster.presets.files.schema import nearest
from tapster.presets.prompting import Prompter
from tapster.presets.sandbox import Sandbox
from tapster.presets.serving.slot import Offer, Slot

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Models:
    def __init__(self, offers: Sequence[Offer]) -> None:
        self.slots = [Slot(offer) for offer in offers]
        self.latest = self.slots[0]
        # Called when the only model has stopped for good.
        self.on_fatal: Callable[[StartupError], object] = lambda _: None
        self.started = asyncio.Event()
        self._refusal: str | None = "The model is still loading. Try again in a moment."
        self._sandbox = Sandbox()
        # Fair, so that requests for the loaded model cannot keep another one out for ever.
        self._memory = asyncio.Lock()
        # Requests that wait for a model to load.
        self.waiting = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        """Loads the first model that will load. Raises `StartupError` if none ever can."""
        errors = []
        for slot in self.slots:
            try:
                await self._load_and_hold(slot)
            except TapsterError as error:
                errors.append(error)
                if len(self.slots) > 1 or not slot.offer.is_local:
                    log.error("%s", error)
            else:
                self.latest = slot
                self.release(slot)
                break
        else:
            # A remote server may simply not be up yet.
            if all(slot.offer.is_local for slot in self.slots):
                raise StartupError(str(errors[0].__cause__ or errors[0]))
        self._refusal = None
        self.started.set()

    def require_started(self) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)

    def find(self, name: str) -> Slot | None:
        return next((slot for slot in self.slots if slot.answers_to(name)), None)

    def require(self, name: str, asker: str) -> Slot:
        if slot := self.find(name):
            return slot
        known = [slot.name for slot in self.slots]
        raise RequestError(
            f"{asker} names the model {name!r}, which is not in the config.{nearest(name, known)}"
        )

    async def take(self, slot: Slot, *, briefly: bool = False) -> Prompter:
        """The model stays loaded until `release`."""
        self.require_started()
        is_wanted_away = slot.offer.is_local and self._memory.locked()
        if slot.is_ready and (briefly or not is_wanted_away):
            return slot.hold()

        def give_back(task: asyncio.Task[Prompter]) -> None:
            if not (task.cancelled() or task.exception()):
                self.release(slot)

        loading = self._spawn(self._load_and_hold(slot))
        self.waiting += 1
        try:
            # A caller who leaves must not leave half a load behind.
            return await asyncio.shield(loading)
        except asyncio.CancelledError:
            loading.add_done_callback(give_back)
            if loading.cancelled():
                raise Unavailable(str(self._refusal)) from None
            raise
        finally:
            self.waiting -= 1

    def release(self, slot: Slot) -> None:
        slot.users -= 1
        if not slot.users:
            slot.unused.set()
            if slot.offer.idle_seconds:
                slot.idle_timer = asyncio.get_running_loop().call_later(
                    slot.offer.idle_seconds, lambda: self._spawn(self._unload_if_idle(slot))
                )

    @asynccontextmanager
    async def borrowed(self, name: str = "") -> AsyncIterator[Prompter]:
        """For counting tokens: with no name, the latest model, so that nothing is swapped."""
        slot = self.find(name) or self.latest
        prompter = await self.take(slot, briefly=True)
        try:
            yield prompter
        finally:
            self.release(slot)

    async def described(self) -> Prompter:
        """The latest model, for its facts only: it may have been unloaded."""
        self.require_started()
        if self.latest.last_prompter:
            return self.latest.last_prompter
        async with self.borrowed() as prompter:
            return prompter

    async def _load_and_hold(self, slot: Slot) -> Prompter:
        is_local = slot.offer.is_local
        async with slot.finding:
            slot.is_loading = not slot.is_ready
            try:
                opener = await slot.offer.find()
                async with self._memory if is_local else nullcontext():
                    if not slot.is_ready:
                        slot.is_loading = True
                        for other in (
                            [s for s in self.slots if s.offer.is_local] if is_local else [slot]
                        ):
                            await other.unused.wait()
                            await other.unload()
                        await slot.load(opener, self._sandbox, partial(self._failed, slot))
                    return slot.hold()
            except TapsterError as error:
                slot.problem = str(error)
                raise Unavailable(f"The model {slot.name} is not available. {error}") from error
            finally:
                slot.is_loading, slot.loaded_share = False, None

    def _failed(self, slot: Slot, reason: str) -> None:
        slot.problem = reason
        if len(self.slots) == 1:
            self.on_fatal(StartupError(reason))
        else:
            log.error("%s", reason)

    async def _unload_if_idle(self, slot: Slot) -> None:
        async with self._memory:
            if slot.prompter and not slot.users:
                await slot.unload()
                log.info("%s was idle, and is unloaded until it is asked for.", slot.name)

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        """Running replies end with the reason."""
        self._refusal = SHUTTING_DOWN
        self.started.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(slot.unload() for slot in self.slots))
        self._sandbox.close()
