"""Relays embedding and reranking to the servers that run the chat model."""

import base64
from typing import Any

import numpy as np

from tapster.native.embeddings import Embedded, EmbeddingRequest
from tapster.native.errors import BackendError, Unavailable
from tapster.presets.settings.forms import Json
from tapster.proxy.backends.connection import Connection
from tapster.proxy.config import ModelEntry


class RemoteEmbedder:
    def __init__(self, entry: ModelEntry) -> None:
        self._model = entry.model or ""
        self._connections = [
            Connection(url, entry.backend_key, entry.backend_timeout) for url in entry.backend
        ]

    async def start(self) -> None:
        """The servers are asked nothing until there is work for them."""

    async def embed(self, request: EmbeddingRequest) -> Embedded:
        *others, last = self._connections
        for connection in others:
            try:
                return await self._ask(connection, request)
            except Unavailable:
                continue
        return await self._ask(last, request)

    async def _ask(self, connection: Connection, request: EmbeddingRequest) -> Embedded:
        model = request.model or self._model
        body: Json = {"model": model} if model else {}
        body |= {} if request.may_cut else {"truncate": False}
        if request.query is None:
            path, body["input"] = "/v1/embeddings", request.inputs
        else:
            path = "/v1/rerank"
            body |= {"query": request.query, "documents": request.inputs}
        answer = await connection.ask("POST", path, body, briefly=False)
        try:
            return _read(answer, request)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise BackendError(
                f"The backend at {connection.url} answered {path} without a result for each input."
            ) from error

    async def close(self) -> None:
        for connection in self._connections:
            await connection.close()


def _read(answer: Any, request: EmbeddingRequest) -> Embedded:
    if request.query is None:
        items, rows = answer["data"], [_vector(item["embedding"]) for item in answer["data"]]
    else:
        items = answer["results"]
        rows = [[item["relevance_score"]] for item in items]
    by_index = dict(zip((item["index"] for item in items), rows, strict=True))
    vectors = np.array([by_index[number] for number in range(len(request.inputs))], np.float32)
    if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
        raise ValueError
    tokens = int((answer.get("usage") or {}).get("total_tokens") or 0)
    cut = tuple(map(int, answer.get("truncated") or ()))
    return Embedded(str(answer.get("model") or request.model or "unknown"), vectors, tokens, cut)


def _vector(value: Any) -> Any:
    return np.frombuffer(base64.b64decode(value), "<f4") if isinstance(value, str) else value
