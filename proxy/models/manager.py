"""The configured models. A local one is loaded on demand, in place of the one in memory."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tapster.native.errors import (
    SHUTTING_DOWN,
    RequestError,
    StartupError,
    TapsterError,
    Unavailable,
)
from tapster.presets.families.sandbox import Sandbox
from tapster.presets.files.schema import nearest
from tapster.proxy.config import Config
from tapster.proxy.models.configured import ConfiguredModel
from tapster.proxy.models.loaded import LoadedModel
from tapster.proxy.progress import reporting

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class ModelManager:
    def __init__(self, config: Config, cache_folder: Path | None) -> None:
        self.configured = [ConfiguredModel(entry, config, cache_folder) for entry in config.models]
        self.latest = self._first_loaded = self.configured[0]
        self._last_one_failed = asyncio.Event()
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
        for model in self.configured:
            try:
                await self._load_and_hold(model, self._why_at_start(model))
            except TapsterError as error:
                errors.append(error)
                if len(self.configured) > 1 or not model.is_local:
                    log.error("%s", error)
            else:
                self.latest = self._first_loaded = model
                self.release(model)
                break
        else:
            # A remote server may simply not be up yet.
            if all(model.is_local for model in self.configured):
                raise StartupError(str(errors[0].__cause__ or errors[0]))
        self._refusal = None
        self.started.set()

    def _why_at_start(self, model: ConfiguredModel) -> str:
        if model is not self.configured[0]:
            return "the models before it did not load"
        if len(self.configured) > 1:
            return "it is the first in the config"
        return "it was named" if model.is_named else "no other was named"

    async def watch(self) -> None:
        """Raises `StartupError` once the only model has stopped for good."""
        await self._last_one_failed.wait()
        raise StartupError(str(self.configured[0].problem))

    def require_started(self) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)

    def named(self, name: str) -> ConfiguredModel:
        """Any unknown name means the first model, or the next while that has never loaded."""
        usable = (m for m in self.configured if m is self._first_loaded or m.last_loaded)
        return self.find(name) or next(usable)

    def find(self, name: str) -> ConfiguredModel | None:
        return next((model for model in self.configured if model.answers_to(name)), None)

    def require(self, name: str, asker: str) -> ConfiguredModel:
        if model := self.find(name):
            return model
        known = [model.name for model in self.configured]
        raise RequestError(
            f"{asker} names the model {name!r}, which is not in the config.{nearest(name, known)}"
        )

    async def acquire(self, model: ConfiguredModel, *, briefly: bool = False) -> LoadedModel:
        """The model stays loaded until `release`."""
        self.require_started()
        is_wanted_away = model.is_local and self._memory.locked()
        if model.is_ready and (briefly or not is_wanted_away):
            return model.hold()

        def give_back(task: asyncio.Task[LoadedModel]) -> None:
            if not (task.cancelled() or task.exception()):
                self.release(model)

        loading = self._spawn(self._load_and_hold(model, model.why_load))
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

    def release(self, model: ConfiguredModel) -> None:
        model.users -= 1
        if not model.users:
            model.unused.set()
            if model.idle_seconds:
                model.idle_timer = asyncio.get_running_loop().call_later(
                    model.idle_seconds, lambda: self._spawn(self._unload_if_idle(model))
                )

    @asynccontextmanager
    async def using(self, name: str = "") -> AsyncIterator[LoadedModel]:
        """For counting tokens: with no name, the latest model, so that nothing is swapped."""
        model = self.find(name) or self.latest
        loaded = await self.acquire(model, briefly=True)
        try:
            yield loaded
        finally:
            self.release(model)

    async def latest_loaded(self) -> LoadedModel:
        """The latest model, for its facts only: it may have been unloaded."""
        self.require_started()
        if self.latest.last_loaded:
            return self.latest.last_loaded
        async with self.using() as loaded:
            return loaded

    async def _load_and_hold(self, model: ConfiguredModel, reason: str) -> LoadedModel:
        is_local = model.is_local
        async with model.fetching:
            model.is_loading = not model.is_ready
            try:
                await model.source.fetch()
                async with self._memory if is_local else nullcontext():
                    if not model.is_ready:
                        model.is_loading = True
                        await self._swap_in(model, reason)
                    return model.hold()
            except TapsterError as error:
                model.problem = str(error)
                raise Unavailable(f"The model {model.name} is not available. {error}") from error
            finally:
                model.is_loading, model.loaded_share = False, None

    async def _swap_in(self, model: ConfiguredModel, reason: str) -> None:
        def state() -> str:
            return "" if model.loaded_share is None else f"{model.loaded_share:.0%}"

        if model.is_local:
            leaving = (m for m in self.configured if m.is_local and m.loaded and m is not model)
            place = "".join(f" in place of {other.name}" for other in leaving)
            log.info("Loading %s%s, as %s.", model.name, place, reason)
        with reporting(f"Loading {model.name}", state):
            await self._make_way_for(model)
            await model.load(self._sandbox, partial(self._failed, model))

    async def _make_way_for(self, model: ConfiguredModel) -> None:
        local = [other for other in self.configured if other.is_local]
        for other in local if model.is_local else [model]:
            # A token count may have taken it again, between its release and this task's turn.
            while other.users:
                await other.unused.wait()
            await other.unload()

    def _failed(self, model: ConfiguredModel, reason: str) -> None:
        model.problem = reason
        if len(self.configured) == 1:
            self._last_one_failed.set()
        else:
            log.error("%s", reason)

    async def _unload_if_idle(self, model: ConfiguredModel) -> None:
        async with self._memory:
            if model.loaded and not model.users:
                await model.unload()
                log.info("%s was idle, and is unloaded until it is asked for.", model.name)

    def after_swap(self, work: Callable[[], Awaitable[None]]) -> None:
        """If a local model is being loaded or unloaded, does this once that is over."""

        async def wait_and_work() -> None:
            async with self._memory:
                await work()

        if self._memory.locked():
            self._spawn(wait_and_work())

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
        await asyncio.gather(*(model.unload() for model in self.configured))
        self._sandbox.close()
