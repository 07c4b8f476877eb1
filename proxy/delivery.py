"""Sends a reply to its caller, streamed or whole, and stops the work if the caller leaves."""

import asyncio
import json
from typing import Protocol

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tapster.native.errors import TapsterError
from tapster.native.events import Done, Event, Text
from tapster.presets.fields.forms import Json
from tapster.proxy.dialects.dialect import Dialect
from tapster.proxy.problems import Problem
from tapster.proxy.service import Reply

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Encoder(Protocol):
    def chunks(self, event: Event) -> list[Json]: ...

    def whole(self, parts: list[Text], done: Done) -> Json: ...


class Delivery(Response):
    def __init__(self, reply: Reply, dialect: Dialect, encoder: Encoder, *, stream: bool) -> None:
        self._reply, self._dialect, self._encoder, self._stream = reply, dialect, encoder, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._stream:
                await self._send_stream(send)
            else:
                await JSONResponse(await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._reply.close()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._reply.cancel()

    async def _whole(self) -> Json:
        while not isinstance(event := await self._reply.next_event(), Done):
            pass
        return self._encoder.whole(self._reply.texts, event)

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            text, more = await self._next_frames()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def _next_frames(self) -> tuple[str, bool]:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                while not (chunks := self._encoder.chunks(event := await self._reply.next_event())):
                    pass
        except TimeoutError:
            return ": keep-alive\n\n", True
        except TapsterError as error:
            return self._frame(self._dialect.error_body(Problem.of(error))), False
        text = "".join(map(self._frame, chunks))
        return (text + self._dialect.stream_end, False) if isinstance(event, Done) else (text, True)

    def _frame(self, chunk: Json) -> str:
        return f"{self._dialect.frame_start}data: {json.dumps(chunk)}\n\n"
