"""For the APIs whose reply is a list of blocks: reasoning, text and calls, each in its turn."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.native.events import Done, Event, Part, Progress, Text, ToolCallPiece
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import optional
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import figures
from tapster.proxy.dialects.dialect import Dialect
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.reading import read_chat
from tapster.proxy.dialects.refusals import refuse
from tapster.proxy.http.body import read_body
from tapster.proxy.http.delivery import Delivery
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.encoding import Outcome
from tapster.proxy.serving.service import Service


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    # Only a call has these two.
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEncoder(ABC):
    """A subclass gives the JSON for each step. A whole answer takes the same steps."""

    def __init__(self, model: str, body: Json) -> None:
        self.body = body
        self.model, self.id = model, secrets.token_hex(12)
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self._has_started = False

    @abstractmethod
    def started(self, progress: Progress | None) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def ended(self, done: Done) -> list[Json]: ...

    @abstractmethod
    def answer(self, done: Done) -> Json: ...

    def chunks(self, index: int, event: Event) -> list[Json]:
        chunks = []
        if not self._has_started:
            self._has_started = True
            chunks += self.started(event if isinstance(event, Progress) else None)
        if isinstance(event, Text | ToolCallPiece):
            chunks += self._take(event)
        elif isinstance(event, Done):
            chunks += [*self._close_last(), *self.ended(event)]
        return chunks

    def whole(self, outcomes: list[Outcome]) -> Json:
        for part in outcomes[0].parts:
            self._take(part)
        return self.answer(outcomes[0].done) | figures.report(outcomes[0].done)

    def _close_last(self) -> list[Json]:
        return self.closed(self.blocks[-1]) if self.blocks else []

    def _take(self, part: Part) -> list[Json]:
        if isinstance(part, ToolCallPiece):
            text, is_new = part.arguments, bool(part.name)
            block = Block("call", len(self.blocks), part.id, part.name)
        else:
            block = Block("reasoning" if part.is_reasoning else "text", len(self.blocks))
            text = part.text
            self.reasoning_tokens += len(part.tokens) * part.is_reasoning
            is_new = bool(text) and not (self.blocks and self.blocks[-1].kind == block.kind)
        chunks = [*self._close_last(), *self.opened(block)] if is_new else []
        if is_new:
            self.blocks.append(block)
        if text:
            self.blocks[-1].pieces.append(text)
            chunks += self.added(self.blocks[-1], text)
        return chunks


@dataclass(frozen=True)
class BlockDialect:
    dialect: Dialect
    path: str
    count_path: str
    # Rewrites a body as OpenAI's chat route would take it.
    as_chat: Callable[[Json], Json]
    encoder: Callable[[str, Json], BlockEncoder]


class BlockApi:
    def __init__(self, api: BlockDialect, service: Service, requests: OpenRequests) -> None:
        self._api, self._service, self._requests = api, service, requests
        self.dialect = api.dialect
        self.routes = [
            Route(api.path, self._complete, methods=["POST"]),
            Route(api.count_path, self._count, methods=["POST"]),
        ]

    def _read(self, http: HttpRequest, body: Json) -> Batch:
        refuse(body, dict.fromkeys(("n", "n_cmpl"), (1,)), "works only on /v1/chat/completions")
        return read_chat(self._api.as_chat(body), self.dialect, self._requests.owner(http))

    async def _complete(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        stream = optional(body, "stream", forms.switch, False)
        completion = await self._requests.start(http, body, self._read(http, body))
        return Delivery(
            completion, self.dialect, self._api.encoder(completion.model, body), stream=stream
        )

    async def _count(self, http: HttpRequest) -> Response:
        (request,) = self._read(http, await read_body(http)).requests
        return JSONResponse({"input_tokens": await self._service.count_chat(request)})
