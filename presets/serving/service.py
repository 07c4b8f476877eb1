"""Starts replies: finds each one's preset and model, and keeps track of them."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tapster.native.cache.file_names import delete_owned
from tapster.native.errors import RequestError, Unavailable
from tapster.native.request import Request
from tapster.presets.casting import Casting, Direction, cast, cast_as_directed
from tapster.presets.files.library import Library
from tapster.presets.prompting import Prompter
from tapster.presets.serving.answer import Answer
from tapster.presets.serving.history import History
from tapster.presets.serving.models import Models
from tapster.presets.serving.reply import Reply
from tapster.presets.serving.slot import Slot

MOST_OPEN_REQUESTS = 512
_SEEDS = 2**32 - 1


class Service:
    def __init__(
        self, library: Library, models: Models, history: History, cache_folder: Path | None
    ) -> None:
        self.library, self.models, self.history = library, models, history
        self._cache_folder = cache_folder
        self.started = time.monotonic()
        self.active: set[Answer] = set()
        self._starting = 0

    @property
    def open_requests(self) -> int:
        return self._starting + len(self.active)

    @property
    def queued(self) -> int:
        """Replies that no backend has begun."""
        begun = sum(not reply.is_queued for answer in self.active for reply in answer.replies)
        return self.models.waiting + sum(answer.count for answer in self.active) - begun

    async def start(
        self,
        requests: Sequence[Request],
        source: str,
        *,
        n: int = 1,
        direction: Direction | None = None,
    ) -> Answer:
        """`n` replies to each request. `source` says who asks, for the status page."""
        self.models.require_started()
        if self.open_requests >= MOST_OPEN_REQUESTS:
            raise Unavailable(
                f"The queue is at its limit of {MOST_OPEN_REQUESTS} requests. Try again later."
            )
        arrived = time.perf_counter()
        self._starting += 1
        try:
            casting = await self._cast(requests[0], direction)
            slot = self._slot_for(requests[0].model, casting, is_directed=direction is not None)
            if requests[0].is_draft and not (slot.is_ready and slot.offer.is_local):
                raise Unavailable("A draft is evaluated only by a local model that is loaded.")
            prompter = await self.models.take(slot)
            self.models.latest = slot
            answer = Answer(
                len(requests) * n, slot.name, partial(self.history.record, source, slot.name)
            )

            def on_end() -> None:
                self.active.discard(answer)
                self.models.release(slot)

            coming = self._replies(prompter, requests, n, casting)
            await answer.begin(coming, 2 * prompter.backend.info.parallel, arrived, on_end)
        finally:
            self._starting -= 1
        self.active.add(answer)
        return answer

    async def _cast(self, request: Request, direction: Direction | None = None) -> Casting:
        if direction:
            return await asyncio.to_thread(cast_as_directed, request, self.library, direction)
        return await asyncio.to_thread(cast, request, self.library)

    def _slot_for(self, asked: str, casting: Casting, *, is_directed: bool) -> Slot:
        # Frontends always send some model's name, so a preset's wins. On the page it is a choice.
        if asked and is_directed:
            return self.models.require(asked, "This chat")
        if casting.preset and casting.model:
            return self.models.require(casting.model, f"The preset {casting.preset.label}")
        return self.models.find(asked) or self.models.slots[0]

    async def _replies(
        self, prompter: Prompter, requests: Sequence[Request], n: int, casting: Casting
    ) -> AsyncGenerator[Reply]:
        batch = {"batch": secrets.token_hex(8), "is_one_of_many": len(requests) > 1}
        for number, request in enumerate(requests):
            try:
                prepared = await prompter.prepare(
                    request, await self._cast(request) if number else casting
                )
                for choice in range(n):
                    ready = _reseeded(prepared.request, choice)
                    ready = ready.model_copy(update=batch) if len(requests) * n > 1 else ready
                    generation = await prompter.backend.start(ready)
                    if not ready.is_draft:
                        self.history.last_prompt = generation.prompt_text
                    yield Reply(replace(prepared, request=ready), generation)
            except RequestError as error:
                if len(requests) > 1:
                    error.args = (f"Prompt {number}: {error}",)
                raise

    async def close(self) -> None:
        """Running replies end with the reason."""
        await self.models.close()
        await asyncio.gather(*(answer.task for answer in self.active))

    async def forget(self, owner: str) -> None:
        """Deletes an owner's cache from memory and disk, for every model."""
        for slot in self.models.slots:
            if slot.prompter:
                await slot.prompter.backend.forget(owner)
        if self._cache_folder:
            await asyncio.to_thread(delete_owned, self._cache_folder, owner)


def _reseeded(request: Request, choice: int) -> Request:
    """With one seed, a request's replies would all be the same."""
    if not choice or request.sampling.seed is None:
        return request
    sampling = request.sampling.model_copy(
        update={"seed": (request.sampling.seed + choice) % _SEEDS}
    )
    return request.model_copy(update={"sampling": sampling})
