"""The remote backend: one server or several under one name."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tapster.native.backend import Generation, ModelInfo, Status
from tapster.native.errors import SHUTTING_DOWN, RequestError, TapsterError, Unavailable
from tapster.native.request import Request
from tapster.proxy.backends.affinity import Affinity, marks_of
from tapster.proxy.backends.member import Member
from tapster.proxy.backends.relay import Relay, prompt_text
from tapster.proxy.config import ModelEntry

Result = TypeVar("Result")

# For telling the servers to stop.
_CLOSE_SECONDS = 2


class Fleet:
    failure = None

    def __init__(self, members: list[Member], info: ModelInfo) -> None:
        self._members, self._first_info = members, info
        self._affinity: Affinity[Member] = Affinity()
        self._chats = dict.fromkeys(members, 0)
        self._relays: set[Relay] = set()

    @classmethod
    async def open(cls, entry: ModelEntry) -> "Fleet":
        """Needs one server to answer. The others are asked again when their turn comes."""
        members = [Member(url, entry) for url in entry.backend]
        outcomes = await asyncio.gather(
            *(member.known() for member in members), return_exceptions=True
        )
        errors = {
            m: e for m, e in zip(members, outcomes, strict=True) if isinstance(e, BaseException)
        }
        found = [member.found for member in members if member.found]
        if not found:
            await asyncio.gather(*(member.link.close() for member in members))
            raise errors[members[0]]
        for member, error in errors.items():
            member.failed(error)
        return cls(members, found[0].info)

    @property
    def info(self) -> ModelInfo:
        known = [member.found.info for member in self._members if member.found] or [
            self._first_info
        ]
        context, parallel = min(i.context for i in known), sum(i.parallel for i in known)
        return replace(known[0], name=self._first_info.name, context=context, parallel=parallel)

    def _in_order(self, home: Member | None = None) -> list[Member]:
        return sorted(
            self._members, key=lambda m: (m.is_resting, m is not home, m.running, self._chats[m])
        )

    async def start(self, request: Request) -> Generation:
        # A batch's prompts are no chats, and are served faster apart.
        is_routed = len(self._members) > 1 and not request.is_one_of_many
        marks = marks_of(prompt_text(request)) if is_routed else []
        home = self._affinity.place_of(marks)

        def on_choice(member: Member) -> None:
            self._chats[member] += member is not home
            self._affinity.remember(marks, member)

        relay = Relay(request, self._in_order(home), on_choice)
        self._relays.add(relay)
        relay.task.add_done_callback(lambda _: self._relays.discard(relay))
        await relay.accepted()
        return relay

    async def _ask_any(self, question: Callable[[Member], Awaitable[Result]]) -> Result:
        *others, last = self._in_order()
        for member in others:
            try:
                return await question(member)
            except RequestError:
                raise
            except TapsterError as error:
                member.failed(error)
        return await question(last)

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        return await self._ask_any(lambda member: member.count_tokens(text, add_bos=add_bos))

    async def tokenize(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        if not parse_special:
            raise RequestError("works only with a local model", "parse_special")
        return await self._ask_any(lambda member: member.tokenize(text, add_bos=add_bos))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._ask_any(lambda member: member.detokenize(tokens))

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        raise RequestError("works only with a local model", "with_pieces")

    async def status(self) -> Status:
        return Status(
            tuple(
                (m.link.url, f"{m.found.kind.title}, {m.running} running" if m.found else "down")
                for m in self._members
            )
        )

    async def forget(self, owner: str) -> None:
        """Another server's cache is out of our reach."""

    async def close(self) -> None:
        for relay in self._relays:
            relay.fail(Unavailable(SHUTTING_DOWN))
            relay.task.cancel()
        if self._relays:
            await asyncio.wait([relay.task for relay in self._relays], timeout=_CLOSE_SECONDS)
        await asyncio.gather(*(member.link.close() for member in self._members))
