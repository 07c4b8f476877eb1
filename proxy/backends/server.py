"""One of the servers behind a model's name."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, nullcontext
from typing import Any

from tapster.native.errors import BackendError, PromptTooLong, RequestError
from tapster.native.message_roles import from_next_message, head_of
from tapster.native.messages import MessageCutter
from tapster.native.request import EngineRequest
from tapster.proxy.backends import bodies, streams
from tapster.proxy.backends.chunks import Chunk
from tapster.proxy.backends.connection import Connection
from tapster.proxy.backends.discovery import ServerInfo, discover
from tapster.proxy.config import ModelEntry

log = logging.getLogger(__name__)

# Fewer than prose has, so that an estimate errs on the side of fitting.
_BYTES_PER_TOKEN = 3
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 1.0, 30.0


def estimate_tokens(text: str) -> int:
    return -(-len(text.encode()) // _BYTES_PER_TOKEN)


class RemoteServer:
    def __init__(self, url: str, entry: ModelEntry) -> None:
        self.connection = Connection(url, entry.backend_key, entry.backend_timeout)
        self._entry = entry
        self.found: ServerInfo | None = None
        self.running = self.chats = 0
        self.rests_until = 0.0
        self._rest_seconds = 0.0
        self._discovering, self._one_at_a_time = asyncio.Lock(), asyncio.Lock()

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self.rests_until

    def failed(self, error: BaseException) -> None:
        if not self._rest_seconds:
            log.warning(
                "The backend at %s failed (%s), and will be tried again later.",
                self.connection.url,
                type(error).__name__,
            )
        if not self.is_resting:
            self._rest_seconds = min(
                _LONGEST_REST_SECONDS, 2 * self._rest_seconds or _FIRST_REST_SECONDS
            )
            self.rests_until = time.monotonic() + self._rest_seconds
        # It may come back with another model.
        self.found = None

    def worked(self) -> None:
        self.rests_until = self._rest_seconds = 0

    async def known(self) -> ServerInfo:
        async with self._discovering:
            self.found = self.found or await discover(self.connection, self._entry)
            return self.found

    async def _ask(self, path: str, body: dict[str, Any], field: str, kind: type) -> Any:
        model = (await self.known()).model
        answer = await self.connection.ask("POST", path, body | ({"model": model} if model else {}))
        if not (isinstance(answer, dict) and isinstance(answer.get(field), kind)):
            raise BackendError(
                f"The backend at {self.connection.url} answered {path} without {field}."
            )
        return answer[field]

    async def tokenize(self, text: str, *, add_bos: bool) -> list[int]:
        found = await self.known()
        if not found.kind.tokenize:
            raise RequestError(f"The backend, {found.kind.title}, does not tokenize.")
        path, text_field, bos_field, ids_field = found.kind.tokenize
        body = {text_field: text.removeprefix(found.added_bos) if add_bos else text}
        return list(
            await self._ask(
                path, body | ({bos_field: add_bos} if bos_field else {}), ids_field, list
            )
        )

    async def detokenize(self, tokens: Sequence[int]) -> str:
        kind = (await self.known()).kind
        if not kind.detokenize:
            raise RequestError(f"The backend, {kind.title}, does not turn tokens into text.")
        return str(
            await self._ask(kind.detokenize[0], {"tokens": list(tokens)}, kind.detokenize[1], str)
        )

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        if (await self.known()).kind.tokenize:
            return len(await self.tokenize(text, add_bos=add_bos))
        return estimate_tokens(text)

    async def fit(self, request: EngineRequest) -> tuple[EngineRequest, int]:
        """The request with its prompt as one text that fits, and the tokens that were cut."""
        found = await self.known()
        if request.chat or not all(isinstance(piece, str) for piece in request.prompt):
            return request.model_copy(
                update={"prompt": (*filter(None, [request.memory]), *request.prompt), "memory": ""}
            ), 0
        memory, text = request.memory, "".join(map(str, request.prompt))
        context, room = found.info.context, request.prompt_room(found.info.context)
        # These servers take no "as long as fits", or cut the prompt to make room for the reply.
        needs_count = request.max_tokens is None and found.kind.protocol != "llamacpp"
        may_overflow = len((memory + text).encode()) >= room and (
            request.cut_overflow or found.kind.cuts_silently
        )
        max_tokens, cut_tokens = request.max_tokens, 0
        if needs_count or may_overflow:
            whole = length = await self.count_tokens(memory + text, add_bos=request.add_bos)
            cutter = MessageCutter([found.info.eos])
            if request.cut_overflow and length > room:
                head = head_of(text, cutter)
                if head.is_system or head.length * length < room * len(text):
                    memory, text = memory + text[: head.length], text[head.length :]
            while request.cut_overflow and length > room and text:
                text = text[max(1, len(memory + text) * (length - room) // length) :]
                text = from_next_message(text, cutter)
                length = await self.count_tokens(memory + text, add_bos=request.add_bos)
            if length < whole and not text:
                raise PromptTooLong(length, context, "The text that a cut keeps")
            if length >= context and (found.info.tokenizes or found.kind.cuts_silently):
                raise PromptTooLong(length, context)
            left, cut_tokens = max(1, context - length - 1), whole - length
            max_tokens = left if max_tokens is None else min(left, max_tokens)
        prompt = (memory + text).removeprefix(found.added_bos)
        return request.model_copy(
            update={"prompt": (prompt,), "memory": "", "max_tokens": max_tokens}
        ), cut_tokens

    async def reply(self, request: EngineRequest) -> AsyncGenerator[Chunk]:
        found = await self.known()
        body = bodies.write_body(request, found.kind, found.model, found.info.context)
        if request.max_tokens == 0 and found.kind.name != "tapster":
            # Others take 0 for "no limit", or refuse it.
            yield Chunk(finish="length")
            return
        async with (
            self._one_at_a_time if found.kind.parallel == 1 else nullcontext(),
            aclosing(streams.follow(self.connection, found.kind, body)) as chunks,
        ):
            async for chunk in chunks:
                yield chunk
