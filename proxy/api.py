"""Tapster from Python: the engine, cache and requests of the routes, with no web server."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Coroutine, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload

from tapster.native.errors import RequestError, TapsterError, Unavailable
from tapster.presets.settings.forms import Json
from tapster.proxy.config import load_config
from tapster.proxy.dialects import embedding_calls, openai_calls
from tapster.proxy.dialects.reading import MOST_PROMPTS
from tapster.proxy.serving import encoding
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.service import Service

__all__ = ["Model", "RequestError", "TapsterError", "open_model"]

Result = TypeVar("Result")
# Text, token ids, or a list, tuple or numpy array of either.
Prompts = str | Iterable[Any]


def open_model(
    model: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "Model":
    """`settings` are the command's flags, such as ctx_size=4096. Returns once it has loaded."""
    flags = settings if model is None else {"model": os.fspath(model), **settings}
    loaded = load_config(Path(config) if config else None, flags)
    # The disk cache belongs to the server, which may be running.
    return Model(Service(loaded, cache_folder=None), Embedders(loaded))


def _plain(value: Any) -> Any:
    """As it would have come out of JSON."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return list(map(_plain, value))
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _body(fields: Json) -> Json:
    return {name: _plain(value) for name, value in fields.items() if value is not None}


class Model:
    """Made by `open_model`. Its methods may be called from any thread."""

    def __init__(self, service: Service, embedders: Embedders) -> None:
        self._service, self._embedders = service, embedders
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self._run(embedders.load())
            self._run(service.models.start())
        except BaseException:
            self.close()
            raise

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        if self._loop.is_closed():
            work.close()
            raise Unavailable("The model has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    @overload
    def create_completion(
        self, prompt: Prompts, *, stream: Literal[False] = False, **fields: Any
    ) -> Json: ...
    @overload
    def create_completion(
        self, prompt: Prompts, *, stream: Literal[True], **fields: Any
    ) -> Iterator[Json]: ...
    def create_completion(
        self, prompt: Prompts, *, stream: bool = False, **fields: Any
    ) -> Json | Iterator[Json]:
        """Takes the fields of /v1/completions, and gives its answer or its chunks."""
        return self._complete({"prompt": prompt, **fields}, stream=stream, chat=False)

    @overload
    def create_chat_completion(
        self, messages: Iterable[Json], *, stream: Literal[False] = False, **fields: Any
    ) -> Json: ...
    @overload
    def create_chat_completion(
        self, messages: Iterable[Json], *, stream: Literal[True], **fields: Any
    ) -> Iterator[Json]: ...
    def create_chat_completion(
        self, messages: Iterable[Json], *, stream: bool = False, **fields: Any
    ) -> Json | Iterator[Json]:
        """Takes the fields of /v1/chat/completions, and gives its answer or its chunks."""
        return self._complete({"messages": messages, **fields}, stream=stream, chat=True)

    def choose(self, prompts: Prompts, choices: Iterable[str], **fields: Any) -> list[str]:
        """One of the choices for each prompt, in order. Greedy unless a temperature is given."""
        listed = _plain([prompts] if isinstance(prompts, str) else prompts)
        options = _plain(choices)
        if not options:
            raise RequestError("must hold at least one", "choices")
        fields = {"temperature": 0, "max_tokens": -1, **fields, "choice": options}
        picks = [
            choice
            for start in range(0, len(listed), MOST_PROMPTS)
            for choice in self.create_completion(listed[start : start + MOST_PROMPTS], **fields)[
                "choices"
            ]
        ]
        if any(pick["text"] not in options for pick in picks):
            raise RequestError("A reply was cut before it was a whole choice. Leave it more room.")
        return [pick["text"] for pick in picks]

    def create_embedding(self, input: Prompts, **fields: Any) -> Json:
        """Takes the fields of /v1/embeddings, and gives its answer."""
        return self._run(embedding_calls.embed(_body({"input": input, **fields}), self._embedders))

    def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> Json:
        """Takes the fields of /v1/rerank, and gives its answer."""
        body = _body({"query": query, "documents": documents, **fields})
        return self._run(embedding_calls.rerank(body, self._embedders))

    def _complete(self, fields: Json, *, stream: bool, chat: bool) -> Json | Iterator[Json]:
        body = _body(fields)
        batch, encoder = self._run(openai_calls.read_call(body, "", self._service, chat=chat))
        completion = self._run(self._service.complete(batch, "Python"))
        encoder.attach(completion)

        def cancel() -> None:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(completion.cancel)

        def chunks() -> Iterator[Json]:
            try:
                while ready := self._run(encoding.next_chunks(completion, encoder)):
                    yield from ready
            finally:
                cancel()

        if stream:
            # A generator that is dropped before its first step runs no `finally`.
            weakref.finalize(generator := chunks(), cancel)
            return generator
        try:
            answer = self._run(encoding.whole(completion, encoder))
            assert isinstance(answer, dict)
            return answer
        finally:
            cancel()

    def close(self) -> None:
        """Frees the model. Leaving a `with` block does the same."""
        atexit.unregister(self.close)
        if not self._loop.is_closed():
            self._run(self._service.close())
            self._run(self._embedders.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
