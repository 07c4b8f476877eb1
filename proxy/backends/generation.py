"""One reply from a remote server, held to its stop strings on our side too."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import aclosing

from tapster.native.backend import EventQueue
from tapster.native.errors import OWN_FAULT, BackendError, RequestError, TapsterError
from tapster.native.events import Done, Event, Finish, Text, Usage
from tapster.native.request import EngineRequest
from tapster.native.sampling.text_stream import TextStream
from tapster.presets.settings.forms import Json
from tapster.proxy.backends.chunks import Chunk
from tapster.proxy.backends.routing import Routing
from tapster.proxy.backends.server import RemoteServer, estimate_tokens

log = logging.getLogger(__name__)

# A refusal within this time gets its own status. Some servers send nothing until the first token.
_ACCEPT_SECONDS = 0.5
# For the first token to reach the caller before anything behind it is read.
_HEAD_START_SECONDS = 0.002


def prompt_text(request: EngineRequest) -> str:
    if request.chat:
        return "".join(
            f"[{message.role}]\n{message.content}\n" for message in request.chat.messages
        )
    return request.memory + "".join(
        piece if isinstance(piece, str) else f"[{piece}]" for piece in request.prompt
    )


class RemoteGeneration(EventQueue):
    def __init__(self, request: EngineRequest, route: Routing) -> None:
        """The route's servers are tried in order, but only until one has written something."""
        self._request, self._route = request, route
        self.prompt_text = prompt_text(request)
        super().__init__()
        self._accepted = asyncio.Event()
        self._error: TapsterError | None = None
        self._text = TextStream(
            request.stop, keep_stop=request.keep_stop, thinking=request.thinking
        )
        self._began = time.perf_counter()
        self._first_token: float | None = None
        self._finish: Finish | None = None
        self._stop_string, self._cut_tokens, self._written = "", 0, ""
        self._usage: Json = {}
        self._is_over = False
        self._enter(route.servers[0])
        self.task = asyncio.create_task(self._run(route.servers))
        self.task.add_done_callback(self._leave)

    def _enter(self, server: RemoteServer) -> None:
        # Counted at once, so that a burst of new chats spreads out.
        self._server = server
        server.running += 1
        self._route.settle_on(server)

    def _leave(self, _: object) -> None:
        self._server.running -= 1
        self._end("cancelled")

    async def accepted(self) -> None:
        """Raises an early refusal."""
        try:
            async with asyncio.timeout(_ACCEPT_SECONDS):
                await self._accepted.wait()
        except TimeoutError:
            return
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._error and self._first_token is None:
            raise self._error

    async def _run(self, servers: Sequence[RemoteServer]) -> None:
        for server in servers:
            if server is not self._server:
                self._server.running -= 1
                self._enter(server)
            try:
                await self._follow(server)
            except TapsterError as error:
                if self._finish:
                    # Only the figures after the reply's end were lost.
                    break
                if not isinstance(error, RequestError):
                    server.failed(error)
                if isinstance(error, RequestError) or self._first_token or server is servers[-1]:
                    self.fail(error)
                    return
            except Exception:
                log.exception("A remote reply failed.")
                self.fail(BackendError(OWN_FAULT))
                return
            else:
                break
        server.worked()
        self._end(self._finish or "eos")

    async def _follow(self, server: RemoteServer) -> None:
        request, self._cut_tokens = await server.fit(self._request)
        if not request.chat:
            self.prompt_text = prompt_text(request)
        async with aclosing(server.reply(request)) as chunks:
            async for chunk in chunks:
                self._accepted.set()
                was_silent = self._first_token is None
                self._take(chunk)
                if self._text.stop:
                    self._finish, self._stop_string = "stop", self._text.stop
                    # Ahead of telling the server, which the caller need not wait for.
                    self._end("stop")
                    return
                if was_silent and self._first_token:
                    await asyncio.sleep(_HEAD_START_SECONDS)

    def _take(self, chunk: Chunk) -> None:
        if chunk.finish == "cancelled":
            raise BackendError(f"The backend at {self._server.connection.url} aborted the reply.")
        if self._first_token is None and (chunk.text or chunk.reasoning or chunk.calls):
            self._first_token = time.perf_counter()
        self._written += chunk.reasoning + chunk.text
        text = self._text.feed(chunk.text.encode(errors="replace"))
        events: list[Event] = [chunk.progress] if chunk.progress else []
        events += [Text(chunk.reasoning, (), is_reasoning=True)] if chunk.reasoning else []
        events += [Text(text, chunk.tokens)] if text or chunk.tokens else []
        for event in (*events, *chunk.calls):
            self.put_nowait(event)
        self._finish = chunk.finish or self._finish
        self._stop_string = chunk.stop_string or self._stop_string
        self._usage = chunk.usage or self._usage

    def fail(self, error: TapsterError) -> None:
        if not self._is_over:
            self._is_over, self._error = True, error
            self.put_nowait(error)
            self._accepted.set()

    def _end(self, finish: Finish) -> None:
        if self._is_over:
            return
        self._is_over = True
        self._accepted.set()
        if rest := self._text.flush():
            self.put_nowait(Text(rest, ()))
        now = time.perf_counter()
        # Estimates stand where the server gave no figures.
        counts: Json = {
            "prompt_tokens": estimate_tokens(self.prompt_text),
            "reply_tokens": estimate_tokens(self._written),
        } | self._usage
        cached = counts.get("exact_tokens", 0) + counts.get("moved_tokens", 0)
        usage = Usage(
            **counts,
            evaluated_tokens=counts["prompt_tokens"] - cached,
            prompt_seconds=(self._first_token or now) - self._began,
            reply_seconds=now - (self._first_token or now),
        )
        seed = self._request.sampling.seed
        self.put_nowait(
            Done(finish, usage, -1 if seed is None else seed, self._stop_string, self._cut_tokens)
        )

    def cancel(self) -> None:
        if not self._is_over:
            self._end("cancelled")
            self.task.cancel()
