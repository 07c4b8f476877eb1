"""An embedding model's process, as its parent sees it. One that has died is started again."""

import asyncio
import logging
from dataclasses import replace

import numpy as np

from tapster.native.embeddings import Embedded, EmbedderSpec, EmbeddingRequest
from tapster.native.errors import SHUTTING_DOWN, Unavailable
from tapster.native.process.child import Child
from tapster.native.process.messages import WorkerCalls

log = logging.getLogger(__name__)

# A long request goes in parts, so that a search waits for one part and not for a whole archive.
_PART = 64


class LocalEmbedder:
    def __init__(self, spec: EmbedderSpec) -> None:
        self._spec = spec
        self._child: Child | None = None
        self._starting = asyncio.Lock()
        self._is_closed = False

    async def start(self) -> Child:
        """Returns once the model is loaded, or raises `StartupError`."""
        async with self._starting:
            if self._is_closed:
                raise Unavailable(SHUTTING_DOWN)
            if self._child and self._child.ended.done():
                cause, self._child = self._child.ended.result(), None
                log.error("%s stopped: %s It is starting again.", self._spec.name, cause)
            self._child = self._child or await self._load()
            return self._child

    async def _load(self) -> Child:
        child = await Child.spawn(lambda _: None)
        level = logging.getLogger("tapster").getEffectiveLevel()
        await child.prepare(
            f"loaded {self._spec.path}", WorkerCalls.load_embedder, self._spec, level
        )
        return child

    async def embed(self, request: EmbeddingRequest) -> Embedded:
        child, parts = await self.start(), []
        for first in range(0, len(request.inputs), _PART):
            part = replace(request, inputs=request.inputs[first : first + _PART], first=first)
            parts.append(await child.call(WorkerCalls.embed, part))
        return Embedded(
            self._spec.name,
            np.concatenate([part.vectors for part in parts]),
            sum(part.tokens for part in parts),
            tuple(number for part in parts for number in part.cut),
        )

    async def close(self) -> None:
        self._is_closed = True
        async with self._starting:
            if self._child:
                await self._child.end()
