"""Sends a body to a server and follows its reply, in each protocol."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx2

from tapster.native.errors import BackendError, TapsterError, Unavailable
from tapster.presets.settings.forms import Json
from tapster.proxy.backends import chunks
from tapster.proxy.backends.chunks import Chunk
from tapster.proxy.backends.connection import Connection, reason_in
from tapster.proxy.backends.kinds import ServerKind

# The Horde caches a job's status for about this long.
_POLL_SECONDS = 1.0
# One event may hold the scores of a whole prompt.
_MOST_EVENT_BYTES = 2**28
_READERS: dict[str, Callable[[Any], Chunk]] = {
    "openai": chunks.openai,
    "llamacpp": chunks.llamacpp,
    "koboldcpp": chunks.koboldcpp,
    "ollama": chunks.ollama,
}


async def follow(connection: Connection, kind: ServerKind, body: Json) -> AsyncGenerator[Chunk]:
    """An empty chunk comes first, once the server has taken the request. Closing stops it."""
    is_chat = "messages" in body
    protocol, path = ("openai", kind.chat_path) if is_chat else (kind.protocol, kind.text_path)
    has_ended = False
    # What stops the work, on a server that does not notice a closed connection.
    stopper = ("POST", kind.abort_path, {"genkey": body["genkey"]}) if kind.abort_path else None
    try:
        if protocol == "koboldai":
            yield chunks.whole(
                _table(await connection.ask("POST", path, body, briefly=False)).get("results")
            )
        elif protocol == "horde":
            job = _table(await connection.ask("POST", path, body)).get("id")
            stopper = ("DELETE", f"/api/v2/generate/text/status/{quote(str(job), safe='')}", {})
            yield Chunk()
            result = await _horde_result(connection, stopper[1])
            has_ended = True
            yield result
        else:
            async with connection.open("POST", path, body) as response:
                yield Chunk()
                async for data in _lines(response) if protocol == "ollama" else _events(response):
                    chunk = _READERS[protocol](_table(json.loads(data)))
                    has_ended |= chunk.finish is not None
                    yield chunk
            if not has_ended:
                raise BackendError(
                    f"The backend at {connection.url} closed the stream before the reply had ended."
                )
    except (ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise BackendError(
            f"The backend at {connection.url} sent an event that is of no use: {cause}"
        ) from error
    finally:
        if stopper and not has_ended:
            with suppress(TapsterError):
                await connection.ask(*stopper)


def _table(event: Any) -> Json:
    if not isinstance(event, dict):
        raise ValueError("it is no JSON object")
    if event.get("error") or event.get("detail"):
        raise BackendError(f"The backend failed: {reason_in(event)}")
    return event


async def _events(response: httpx2.Response) -> AsyncIterator[str]:
    async for event in httpx2.EventSource(response, max_event_size=_MOST_EVENT_BYTES):
        if event.data.strip() not in ("", "[DONE]"):
            yield event.data


async def _lines(response: httpx2.Response) -> AsyncIterator[str]:
    # Not aiter_lines, which also breaks at separators that JSON allows inside a string.
    rest = ""
    async for text in response.aiter_text():
        *lines, rest = (rest + text).split("\n")
        for line in filter(str.strip, lines):
            yield line


async def _horde_result(connection: Connection, path: str) -> Chunk:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        status = _table(await connection.ask("GET", path))
        if status.get("faulted"):
            raise BackendError("The Horde's workers failed on this request.")
        if status.get("done"):
            return chunks.whole(status.get("generations"))
        if status.get("is_possible") is False:
            raise Unavailable(
                "No worker of the Horde can take this request. "
                "Name another model, or lower --ctx-size or the reply's length."
            )
