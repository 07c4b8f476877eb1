"""The one door to the models, for the routes, the chat page and the Python API."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tapster.native.backend import Forgetting, Status
from tapster.native.cache.disk.file_names import delete_owned
from tapster.native.errors import RequestError, TapsterError, Unavailable
from tapster.native.request import EngineRequest
from tapster.presets.building.layering import settings_in_force
from tapster.presets.building.scene import Scene
from tapster.presets.building.selection import Selection, select_preset
from tapster.presets.files.library import Library
from tapster.presets.request import Request
from tapster.presets.settings.values import RequestSettings
from tapster.proxy.ahead.typed import as_far_as
from tapster.proxy.config import Config
from tapster.proxy.models.configured import ConfiguredModel
from tapster.proxy.models.loaded import LoadedModel
from tapster.proxy.models.manager import ModelManager
from tapster.proxy.remembered import Remembered
from tapster.proxy.serving.advice import Advice
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.completion import Completion
from tapster.proxy.serving.history import History, Origin
from tapster.proxy.serving.reply import Reply

MOST_OPEN_REQUESTS = 512
_STATUS_SECONDS = 0.5
_SEEDS = 2**32 - 1


class Service:
    def __init__(
        self, config: Config, cache_folder: Path | None, remembered: Remembered | None = None
    ) -> None:
        """With no `cache_folder`, nothing is cached on disk."""
        self.library = Library(config.data_dir)
        self.history = History(keeps_prompts=config.show_prompts)
        self.advice = Advice()
        self.started = time.monotonic()
        self.models = ModelManager(config, cache_folder, remembered)
        self.cache_folder = cache_folder
        self._running: dict[Completion, asyncio.Task[None]] = {}
        self._starting = 0

    async def complete(self, batch: Batch, source: str) -> Completion:
        """Returns once the first replies have started. `source` says who asks, for Status."""
        first, selection = batch.requests[0], None
        origin = Origin(source, "", time.perf_counter(), first.owner)
        self._starting += 1
        try:
            self._require_room()
            selection = await asyncio.to_thread(select_preset, first, self.library)
            model = self._model_for(first, selection)
            origin = replace(origin, model=model.name)
            return await self._start(batch, origin, model, selection)
        except TapsterError as error:
            self.history.record_refusal(origin, error, selection)
            raise
        finally:
            self._starting -= 1

    def _require_room(self) -> None:
        self.models.require_started()
        if self.open_requests > MOST_OPEN_REQUESTS:
            raise Unavailable(
                f"The queue is at its limit of {MOST_OPEN_REQUESTS} requests. Try again later."
            )

    async def _start(
        self, batch: Batch, origin: Origin, model: ConfiguredModel, selection: Selection
    ) -> Completion:
        loaded = await self.models.acquire(model)
        self.models.latest = model
        replies = self._replies(loaded, batch, selection)
        if not batch.requests[0].setup:
            asked = batch.requests[0].model
            self.advice.review(batch.requests[0], loaded, is_stand_in=self._is_only_listed(asked))
        # A model may learn its name only as it loads.
        origin = replace(origin, model=model.name)
        completion = Completion(replies, batch.size, origin, self.history)
        window = 2 * loaded.info.parallel
        try:
            await completion.start_replies(window)
        except BaseException:
            completion.cancel()
            raise
        finally:
            self._running[completion] = asyncio.create_task(self._run(completion, window, model))
        return completion

    def _is_only_listed(self, name: str) -> bool:
        return name.casefold() in self.models.listed_names and not self.models.find(name)

    def _model_for(self, request: Request, selection: Selection) -> ConfiguredModel:
        # Frontends always send some model's name, so a preset's wins. On the page it is a choice.
        if request.model and request.setup:
            return self.models.require(request.model, "This chat")
        if selection.preset and selection.model:
            return self.models.require(selection.model, f"The preset {selection.preset.label}")
        return self.models.named(request.model)

    def settings_for(self, request: Request) -> RequestSettings:
        """Those that would be in force. It reads files, and loads no model."""
        selection, defaults = select_preset(request, self.library), {}
        if self.models.configured and (model := self._model_for(request, selection).last_loaded):
            defaults = model.builder.model_defaults
        return settings_in_force(request, defaults, selection)

    async def tell(self, requests: Sequence[Request], typing: str = "") -> bool:
        """One of these is about to be sent. False if its model is not loaded, or is remote."""
        self._require_room()
        selections = [await asyncio.to_thread(select_preset, r, self.library) for r in requests]
        models = list(map(self._model_for, requests, selections))
        if not (models[0].is_ready and models[0].loaded and (ahead := models[0].loaded.ahead)):
            return False
        async with self.models.using(models[0].name) as loaded:
            prepared = [
                (await loaded.builder.prepare(request, selection)).request
                for request, selection, model in zip(requests, selections, models, strict=True)
                if model is models[0]
            ]
        ahead.tell([as_far_as(typing, request) for request in prepared])
        return True

    async def _replies(
        self, model: LoadedModel, batch: Batch, selection: Selection
    ) -> AsyncGenerator[Reply]:
        batch_id = secrets.token_hex(8)
        for number, request in enumerate(batch.requests):
            try:
                if number:
                    selection = await asyncio.to_thread(select_preset, request, self.library)
                prepared = await model.builder.prepare(request, selection)
                for choice in range(batch.n):
                    engine_request = _for_batch(prepared.request, batch, batch_id, choice)
                    generation = await (model.ahead or model.backend).start(engine_request)
                    shown = generation.prompt_text if request.may_be_stored else None
                    self.history.note_prompt(shown, request.owner)
                    yield Reply(prepared, generation)
            except RequestError as error:
                if len(batch.requests) > 1:
                    error.args = (f"Prompt {number}: {error}",)
                raise

    async def _run(self, completion: Completion, window: int, model: ConfiguredModel) -> None:
        try:
            await completion.run(window)
        finally:
            del self._running[completion]
            self.models.release(model)
            completion.finished.set()

    async def count_chat(self, request: Request) -> int:
        """The tokens of the prompt that this chat would get, with nothing cut."""
        selection = await asyncio.to_thread(select_preset, request, self.library)
        async with self.models.using(self._model_for(request, selection).name) as model:
            prompt = await model.builder.whole_prompt(request, selection)
            return await model.backend.count_tokens(prompt, add_bos=True)

    async def apply_template(self, request: Request) -> str:
        """With no character's preset."""
        async with self.models.using(request.model) as model:
            return await model.builder.whole_prompt(
                request, Selection(Scene(), None, uses_card=False)
            )

    async def model_statuses(self) -> list[tuple[ConfiguredModel, Status | None]]:
        return [
            (model, await model.loaded.status() if model.loaded else None)
            for model in self.models.configured
        ]

    @property
    def open_requests(self) -> int:
        return self._starting + len(self._running)

    @property
    def writing(self) -> int:
        """Replies that a backend has begun, and not finished."""
        return sum(completion.writing for completion in self._running)

    @property
    def queued(self) -> int:
        """Replies that no backend has begun."""
        replies = [reply for completion in self._running for reply in completion.replies]
        begun = [reply for reply in replies if not reply.is_queued]
        asked = sum(completion.count for completion in self._running)
        return self.models.waiting + asked - len(begun)

    async def metrics(self) -> bytes:
        statuses = []
        # Metrics matter most when an engine is stuck. Its drift then keeps its last value.
        with suppress(TimeoutError):
            statuses = await asyncio.wait_for(self.model_statuses(), _STATUS_SECONDS)
        known = {model.name: status for model, status in statuses if status}
        return self.history.metrics.exposition(self.queued, self.open_requests, known)

    async def forget(self, owner: str) -> None:
        """Ends an owner's replies, and deletes its prompts and its cache, for every model."""
        for completion in [each for each in self._running if each.owner == owner]:
            completion.cancel()
            await completion.finished.wait()
        await self._forget(Forgetting(owner))

    async def take_back(self, owner: str) -> None:
        """After an edit. The owner's next reply is exact, and its earlier prompts are deleted."""
        await self._forget(Forgetting(owner, keeps_prefix=True))

    async def forget_all(self) -> None:
        """Replies that are being written go on, and are not kept."""
        await self._forget(Forgetting())

    async def _forget(self, forgetting: Forgetting) -> None:
        for completion in self._running:
            if forgetting.covers(completion.owner):
                completion.forget_prompts()
        self.history.forget(forgetting)
        await self._forget_cache(forgetting)
        # A model that is being unloaded can no longer be asked, and may yet write the cache out.
        self.models.after_swap(lambda: self._forget_cache(forgetting))

    async def _forget_cache(self, forgetting: Forgetting) -> None:
        for model in self.models.configured:
            if model.loaded:
                await (model.loaded.ahead or model.loaded.backend).forget(forgetting)
        if self.cache_folder:
            await asyncio.to_thread(delete_owned, self.cache_folder, forgetting.owner)

    async def close(self) -> None:
        """Running replies end with the reason."""
        await self.models.close()
        await asyncio.gather(*self._running.values())


def _for_batch(request: EngineRequest, batch: Batch, batch_id: str, choice: int) -> EngineRequest:
    if batch.size == 1:
        return request
    sampling = request.sampling
    if sampling.seed is not None:
        # With one seed, a request's replies would all be the same.
        sampling = sampling.model_copy(update={"seed": (sampling.seed + choice) % _SEEDS})
    is_one_of_many = len(batch.requests) > 1
    return request.model_copy(
        update={"sampling": sampling, "batch": batch_id, "is_one_of_many": is_one_of_many}
    )
