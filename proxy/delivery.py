"""Sends a reply to its caller, streamed or whole, and stops the work if the caller leaves."""

import asyncio
import json

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tapster.native.errors import TapsterError
from tapster.presets.fields.forms import Json
from tapster.presets.serving.answer import Answer
from tapster.proxy.dialects import encoding
from tapster.proxy.dialects.dialect import Dialect
from tapster.proxy.dialects.encoding import Encoder
from tapster.proxy.problems import Problem

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Delivery(Response):
    def __init__(self, answer: Answer, dialect: Dialect, encoder: Encoder, *, stream: bool) -> None:
        self._answer, self._dialect, self._encoder, self._stream = answer, dialect, encoder, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(disconnect(receive))
        watcher.add_done_callback(lambda _: self._answer.cancel())
        try:
            if self._stream:
                await self._send_stream(send)
            else:
                body = await encoding.whole(self._answer, self._encoder)
                await JSONResponse(body)(scope, receive, send)
        finally:
            watcher.cancel()

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            text, more = await self._next_frames()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def _next_frames(self) -> tuple[str, bool]:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                chunks = await encoding.next_chunks(self._answer, self._encoder)
        except TimeoutError:
            return ": keep-alive\n\n", True
        except TapsterError as error:
            return self._frame(self._dialect.error_body(Problem.of(error))), False
        return (
            ("".join(map(self._frame, chunks)), True)
            if chunks
            else (self._dialect.stream_end, False)
        )

    def _frame(self, chunk: Json) -> str:
        return f"{self._dialect.frame_start}data: {json.dumps(chunk)}\n\n"
