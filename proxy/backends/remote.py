"""The remote backend: one server or several under one name."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tapster.native.backend import Forgetting, Generation, ModelInfo, Status
from tapster.native.errors import SHUTTING_DOWN, RequestError, TapsterError, Unavailable
from tapster.native.fidelity.cases import Turns
from tapster.native.request import CacheMode, EngineRequest
from tapster.proxy.backends.affinity import Affinity, marks_of
from tapster.proxy.backends.generation import RemoteGeneration, prompt_text
from tapster.proxy.backends.routing import Routing, in_order
from tapster.proxy.backends.server import RemoteServer
from tapster.proxy.config import ModelEntry

Result = TypeVar("Result")

# For telling the servers to stop.
_CLOSE_SECONDS = 2


class RemoteBackend:
    failure = None
    is_outdated = False

    def __init__(self, servers: list[RemoteServer], info: ModelInfo) -> None:
        self._servers, self._first_info = servers, info
        self._affinity: Affinity[RemoteServer] = Affinity()
        self._generations: set[RemoteGeneration] = set()

    @classmethod
    async def open(cls, entry: ModelEntry) -> "RemoteBackend":
        """Needs one server to answer. The others are asked again when their turn comes."""
        servers = [RemoteServer(url, entry) for url in entry.backend]
        outcomes = await asyncio.gather(
            *(server.known() for server in servers), return_exceptions=True
        )
        errors = {
            m: e for m, e in zip(servers, outcomes, strict=True) if isinstance(e, BaseException)
        }
        found = [server.found for server in servers if server.found]
        if not found:
            await asyncio.gather(*(server.connection.close() for server in servers))
            raise errors[servers[0]]
        for server, error in errors.items():
            server.failed(error)
        return cls(servers, found[0].info)

    @property
    def info(self) -> ModelInfo:
        known = [server.found.info for server in self._servers if server.found] or [
            self._first_info
        ]
        context, parallel = min(i.context for i in known), sum(i.parallel for i in known)
        return replace(known[0], name=self._first_info.name, context=context, parallel=parallel)

    async def start(self, request: EngineRequest) -> Generation:
        # A batch's prompts are no chats, and are served faster apart.
        is_routed = len(self._servers) > 1 and not request.is_one_of_many
        marks = marks_of(prompt_text(request)) if is_routed else []
        generation = RemoteGeneration(request, Routing(self._servers, self._affinity, marks))
        self._generations.add(generation)
        generation.task.add_done_callback(lambda _: self._generations.discard(generation))
        await generation.accepted()
        return generation

    async def _ask_any(self, question: Callable[[RemoteServer], Awaitable[Result]]) -> Result:
        *others, last = in_order(self._servers)
        for server in others:
            try:
                return await question(server)
            except RequestError:
                raise
            except TapsterError as error:
                server.failed(error)
        return await question(last)

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        return await self._ask_any(lambda server: server.count_tokens(text, add_bos=add_bos))

    async def tokenize(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        if not parse_special:
            raise RequestError("works only with a local model", "parse_special")
        return await self._ask_any(lambda server: server.tokenize(text, add_bos=add_bos))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._ask_any(lambda server: server.detokenize(tokens))

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        raise RequestError("works only with a local model", "with_pieces")

    async def status(self) -> Status:
        return Status(
            tuple(
                (
                    m.connection.url,
                    f"{m.found.kind.title}, {m.running} running" if m.found else "down",
                )
                for m in self._servers
            )
        )

    async def splices_cuts(self, mode: CacheMode) -> bool:
        return False

    async def start_probe(self, turns: Turns) -> None:
        """Only a local model is probed."""

    async def forget(self, forgetting: Forgetting) -> None:
        """Another server's cache is out of our reach."""

    async def close(self) -> None:
        for generation in self._generations:
            generation.fail(Unavailable(SHUTTING_DOWN))
            generation.task.cancel()
        if self._generations:
            await asyncio.wait(
                [generation.task for generation in self._generations], timeout=_CLOSE_SECONDS
            )
        await asyncio.gather(*(server.connection.close() for server in self._servers))
