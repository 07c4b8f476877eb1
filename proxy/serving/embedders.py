"""The embedding model and the reranker, which stay loaded whichever chat model is."""

import asyncio
from functools import partial
from typing import Protocol

from tapster.native.embeddings import Embedded, EmbedderSpec, EmbeddingRequest
from tapster.native.errors import SHUTTING_DOWN, NotOffered, Unavailable
from tapster.native.process.embedder import LocalEmbedder
from tapster.native.warn_once import warn_once
from tapster.proxy.builds.choice import find_library
from tapster.proxy.config import Config, ModelEntry
from tapster.proxy.models.files.locate import locate_model
from tapster.proxy.models.finding import find_apart
from tapster.proxy.progress import reporting

MOST_OPEN_REQUESTS = 128
_NO_EMBEDDER = (
    "Tapster has no embedding model. Choose one under Models, or start it with one, such as "
    "--embedding-model sentence-transformers/all-MiniLM-L6-v2."
)
_NO_RERANKER = (
    "Tapster has no reranker. Start it with one, such as "
    "--reranker-model cross-encoder/ms-marco-MiniLM-L6-v2."
)


class _Embedder(Protocol):
    async def start(self) -> object: ...

    async def embed(self, request: EmbeddingRequest) -> Embedded: ...

    async def close(self) -> None: ...


class Embedders:
    def __init__(self, config: Config) -> None:
        self._config = config
        # By whether it reranks.
        self._running: dict[bool, _Embedder] = {}
        self._refusal: str | None = "The model is still loading. Try again in a moment."
        self._open = 0
        self._changing = asyncio.Lock()

    @property
    def embeds(self) -> bool:
        return False in self._running

    async def load(self) -> None:
        """Call it before the chat model loads, whose fit then sees what these have taken."""
        config = self._config
        remote = next((entry for entry in config.models if entry.backend), None)
        try:
            for reranks, name in ((False, config.embedding_model), (True, config.reranker_model)):
                if name:
                    await self.use(name, reranks=reranks)
                elif remote:
                    # Imported late, so that a server with only local models holds no HTTP client.
                    from tapster.proxy.backends.embeddings import RemoteEmbedder

                    self._running[reranks] = embedder = RemoteEmbedder(remote)
                    await embedder.start()
        finally:
            self._refusal = None

    async def use(self, name: str | None, *, reranks: bool = False) -> None:
        """If it does not load, the one before it stays."""
        async with self._changing:
            new = None
            if name:
                new = LocalEmbedder(await find_apart(partial(self._locate, name, reranks=reranks)))
                with reporting("Loading the models for embeddings"):
                    await new.start()
            old = self._running.pop(reranks, None)
            self._running |= {reranks: new} if new else {}
            while old and self._open:
                await asyncio.sleep(0.1)
            if old:
                await old.close()

    def _locate(self, name: str, *, reranks: bool) -> EmbedderSpec:
        config = self._config
        # It goes on the first GPU, whichever the chat model takes.
        device = () if config.embedding_gpu else ("none",)
        first = next(iter(config.models), config.for_chosen)
        use = ModelEntry(device=device, split_mode="none", repack=first.repack)
        library, file = find_library(config, use), locate_model(name, config.data_dir / "models")
        return EmbedderSpec(
            file.path,
            file.name,
            library,
            reranks,
            config.embedding_ctx_size,
            config.pooling,
            first.threads_batch or first.threads,
            config.embedding_gpu,
        )

    async def embed(self, request: EmbeddingRequest) -> Embedded:
        """A request with a query goes to the reranker."""
        reranks = request.query is not None
        if self._refusal:
            raise Unavailable(self._refusal)
        if reranks not in self._running:
            raise NotOffered(_NO_RERANKER if reranks else _NO_EMBEDDER)
        if self._open >= MOST_OPEN_REQUESTS:
            raise Unavailable(
                f"The queue is at its limit of {MOST_OPEN_REQUESTS} requests. Try again later."
            )
        self._open += 1
        try:
            embedded = await self._running[reranks].embed(request)
        finally:
            self._open -= 1
        if embedded.cut:
            warn_once(
                f"Some texts are longer than {embedded.model} reads, so their ends do not count. "
                "In SillyTavern's Vector Storage, a smaller chunk size avoids that."
            )
        return embedded

    async def close(self) -> None:
        self._refusal = SHUTTING_DOWN
        await asyncio.gather(*(embedder.close() for embedder in self._running.values()))
