"""Sends a reply to its caller, streamed or whole, and stops the work if the caller leaves."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tapster.native.errors import TapsterError
from tapster.presets.settings.forms import Json
from tapster.proxy.http.errors import Problem
from tapster.proxy.serving import encoding
from tapster.proxy.serving.completion import Completion
from tapster.proxy.serving.encoding import Encoder

Result = TypeVar("Result")

KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Framing(Protocol):
    """How a dialect wraps the events of a stream."""

    def frame_start(self, chunk: Json, /) -> str: ...

    @property
    def stream_end(self) -> str: ...

    def error_body(self, problem: Problem, /) -> Json: ...


async def disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_gone(work: Awaitable[Result], receive: Receive) -> Result:
    """Cancels the work if the caller leaves. The body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.create_task(disconnect(receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


class Delivery(Response):
    def __init__(
        self, completion: Completion, framing: Framing, encoder: Encoder, *, stream: bool
    ) -> None:
        self._completion, self._framing, self._encoder, self._stream = (
            completion,
            framing,
            encoder,
            stream,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(disconnect(receive))
        watcher.add_done_callback(lambda _: self._completion.cancel())
        try:
            if self._stream:
                await self._send_stream(send)
            else:
                body = await encoding.whole(self._completion, self._encoder)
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
                chunks = await encoding.next_chunks(self._completion, self._encoder)
        except TimeoutError:
            return ": keep-alive\n\n", True
        except TapsterError as error:
            return self._frame(self._framing.error_body(Problem.of(error))), False
        return (
            ("".join(map(self._frame, chunks)), True)
            if chunks
            else (self._framing.stream_end, False)
        )

    def _frame(self, chunk: Json) -> str:
        return f"{self._framing.frame_start(chunk)}data: {json.dumps(chunk)}\n\n"
