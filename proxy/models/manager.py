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
from tapster.proxy.config import Config, ModelEntry
from tapster.proxy.models.configured import ConfiguredModel
from tapster.proxy.models.loaded import LoadedModel
from tapster.proxy.models.local import LocalSource
from tapster.proxy.models.remote import RemoteSource
from tapster.proxy.progress import reporting
from tapster.proxy.remembered import ModelChoices, Remembered

log = logging.getLogger(__name__)

Result = TypeVar("Result")
NO_MODEL = "No model has been chosen yet. Choose one under Models on Tapster's page."


class ModelManager:
    def __init__(
        self, config: Config, cache_folder: Path | None, remembered: Remembered | None = None
    ) -> None:
        self._config, self._cache_folder = config, cache_folder
        self._remembered = remembered or Remembered()
        # Settings are remembered only once the model has loaded with them.
        self._untried: dict[str, ModelChoices] = {}
        self.configured = [self._model(entry) for entry in config.models]
        # It answers requests that name no model, and the latest one used counts tokens.
        self.usual = self._latest = next(iter(self.configured), None)
        self.initial = self.usual and self.usual.entry
        self.choices_made = self._choosing = 0
        # Of the models that the owner has been shown or has loaded, in small letters.
        self.listed_names: set[str] = set()
        self._last_one_failed = asyncio.Event()
        self.started = asyncio.Event()
        self._refusal: str | None = "The model is still loading. Try again in a moment."
        self._sandbox = Sandbox()
        # Fair, so that requests for the loaded model cannot keep another one out for ever.
        self._memory = asyncio.Lock()
        # Requests that wait for a model to load.
        self.waiting = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    def _model(self, entry: ModelEntry, *, is_chosen: bool = False) -> ConfiguredModel:
        if entry.backend:
            return ConfiguredModel(entry, RemoteSource(entry))
        source = LocalSource(entry, self._config, self._cache_folder, self.choices_for)
        return ConfiguredModel(entry, source, is_chosen=is_chosen)

    def choices_for(self, path: Path) -> ModelChoices:
        return self._untried.get(str(path)) or self._remembered.choices_for(path)

    async def start(self) -> None:
        """Loads the first model that will load. Raises `StartupError` if none ever can."""
        errors, models = [], list(self.configured)
        for model in models:
            try:
                await self._load_and_hold(model, self._why_at_start(model), is_start=True)
            except TapsterError as error:
                if self.choices_made:
                    return
                errors.append(error)
                if len(models) > 1 or not model.is_local:
                    log.error("%s", error)
            else:
                if not self.choices_made:
                    self.usual = self._latest = model
                self.release(model)
                break
        else:
            # A remote server may simply not be up yet.
            if models and all(model.is_local for model in models):
                raise StartupError(str(errors[0].__cause__ or errors[0]))
        self.open()

    def open(self) -> None:
        """From now on requests are taken, whether or not a model has loaded."""
        if not self.started.is_set():
            self._refusal = None
            self.started.set()

    def _why_at_start(self, model: ConfiguredModel) -> str:
        if model is not self.configured[0]:
            return "the models before it did not load"
        if len(self.configured) > 1:
            return "it is the first in the config"
        return "it was named" if model.is_named else "no other was named"

    async def watch(self) -> None:
        """Raises `StartupError` once the config's only model has stopped for good."""
        await self._last_one_failed.wait()
        raise StartupError(str(self.configured[0].problem))

    def choose(
        self, wanted: ConfiguredModel | ModelEntry, reason: str, choices: ModelChoices | None = None
    ) -> asyncio.Task[None]:
        """Loads a model for the owner. From now on no other answers in its place."""
        model = wanted
        if isinstance(model, ModelEntry):
            same = (other for other in self.configured if other.entry == wanted)
            model = next(same, None) or self._model(model, is_chosen=True)
        if model not in self.configured:
            self.configured = [*self.configured, model]
        is_changed = False
        if choices is not None and model.path:
            is_changed = choices != self.choices_for(model.path)
            self._untried[str(model.path)] = choices
        self.usual = self._latest = model
        self.initial = self.initial or model.entry
        self.choices_made += 1
        self._choosing += 1
        afresh = is_changed or model.problem is not None
        model.problem, model.is_loading = None, afresh or not model.is_ready
        self.open()
        return self._spawn(self._load_chosen(model, reason, afresh=afresh))

    async def _load_chosen(self, model: ConfiguredModel, reason: str, *, afresh: bool) -> None:
        try:
            await self._load_and_hold(model, reason, afresh=afresh)
            self.release(model)
            await self.remember(model)
        except TapsterError as error:
            if model is self.usual:
                log.error("%s", error)
        finally:
            self._choosing -= 1

    async def remember(self, model: ConfiguredModel) -> None:
        """For the next start, with the settings that it has loaded with."""
        source = model.source
        if model is self.usual and model.is_named and isinstance(source, LocalSource):

            def write() -> None:
                with self._remembered.changing() as remembered:
                    remembered.last_model = str(model.path)
                    remembered.models[str(model.path)] = source.choices

            await asyncio.to_thread(write)

    def unload(self, model: ConfiguredModel) -> asyncio.Task[None]:
        """Once its running replies have ended. The next request that needs it loads it again."""

        async def wait_and_unload() -> None:
            try:
                async with self._memory:
                    await self._unload_when_unused(model)
            finally:
                model.is_unloading = False
            log.info("%s is unloaded until it is asked for.", model.name)

        model.is_unloading = True
        return self._spawn(wait_and_unload())

    async def withdraw(self, model: ConfiguredModel) -> None:
        """Unloads a model whose file is to go, and offers it no longer."""
        async with self._memory:
            await self._unload_when_unused(model)
            self._drop([model])

    def _drop(self, models: list[ConfiguredModel]) -> None:
        self.configured = [model for model in self.configured if model not in models]
        self.listed_names |= {model.name.casefold() for model in models}
        self.usual = None if self.usual in models else self.usual
        self._latest = self.usual if self._latest in models else self._latest

    def require_started(self) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)

    def require_usable(self) -> None:
        self.require_started()
        if (model := self.latest).is_local and model.problem and not model.is_loading:
            raise Unavailable(f"The model {model.name} is not available. {model.problem}")

    def named(self, name: str) -> ConfiguredModel:
        """No name, or an unknown one, means the model that was loaded last."""
        if model := self.find(name) or self.usual:
            return model
        raise Unavailable(NO_MODEL)

    @property
    def latest(self) -> ConfiguredModel:
        return self._latest or self.named("")

    @latest.setter
    def latest(self, model: ConfiguredModel) -> None:
        if model in self.configured and not self._choosing:
            self._latest = model

    def find(self, name: str) -> ConfiguredModel | None:
        return next((model for model in self.configured if model.answers_to(name)), None)

    def require(self, name: str, asker: str) -> ConfiguredModel:
        if model := self.find(name):
            return model
        known = [model.name for model in self.configured]
        raise RequestError(
            f"{asker} names the model {name!r}, which is neither loaded nor in the config. "
            f"Load it under Models, or choose another.{nearest(name, known)}"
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
        # A frontend's polling must not load a model that has just failed.
        self.require_usable()
        async with self.using() as loaded:
            return loaded

    async def _load_and_hold(
        self, model: ConfiguredModel, reason: str, *, afresh: bool = False, is_start: bool = False
    ) -> LoadedModel:
        async with model.fetching:
            model.is_loading = afresh or not model.is_ready
            try:
                await model.source.fetch(afresh=afresh)
                async with self._memory if model.is_local else nullcontext():
                    if self._is_replaced(model, is_start=is_start):
                        raise Unavailable("Another has been chosen in its place.")
                    if afresh or not model.is_ready:
                        model.is_loading = True
                        await self._swap_in(model, reason)
                    return model.hold()
            except TapsterError as error:
                model.problem = None if self._is_replaced(model, is_start=is_start) else str(error)
                raise Unavailable(f"The model {model.name} is not available. {error}") from error
            finally:
                model.is_loading, model.loaded_share = False, None

    def _is_replaced(self, model: ConfiguredModel, *, is_start: bool) -> bool:
        return model not in self.configured or (
            is_start and bool(self.choices_made) and model is not self.usual
        )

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
        if model.is_local and not self._choosing and (self.usual or model).is_local:
            self.usual = model

    async def _make_way_for(self, model: ConfiguredModel) -> None:
        local = [other for other in self.configured if other.is_local]
        for other in local if model.is_local else [model]:
            await self._unload_when_unused(other)
        if model.is_local:
            others = [other for other in local if other is not model and other is not self.usual]
            self._drop([other for other in others if other.is_chosen or other.is_starter])

    async def _unload_when_unused(self, model: ConfiguredModel) -> None:
        # A token count may have taken it again, between its release and this task's turn.
        while model.users:
            await model.unused.wait()
        await model.unload()

    def _failed(self, model: ConfiguredModel, reason: str) -> None:
        model.problem = reason
        if len(self.configured) == 1 and not self.choices_made:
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
