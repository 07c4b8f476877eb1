"""The local backend: keeps an engine's process running, and starts another when it dies."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tapster.native.backend import Forgetting, Generation, ModelInfo, ReportProgress, Status
from tapster.native.errors import SHUTTING_DOWN, TapsterError, Unavailable
from tapster.native.fidelity.cases import Turns
from tapster.native.loading.identity import file_stamps
from tapster.native.memory import Fit
from tapster.native.process.child import Child, EngineDied
from tapster.native.process.messages import EngineCalls, WorkerCalls
from tapster.native.request import CacheMode, EngineRequest
from tapster.native.settings import EngineSpec

log = logging.getLogger(__name__)

# With no reply finished in between. Above a client's three tries of one deadly request.
MOST_CRASHES = 5
# For writing the cache to a slow disk.
_CLOSE_SECONDS = 120


async def _load(spec: EngineSpec, report: ReportProgress) -> tuple[Child, ModelInfo]:
    child = await Child.spawn(report)
    level = logging.getLogger("tapster").getEffectiveLevel()
    return child, await child.prepare(f"loaded {spec.path}", WorkerCalls.load, spec, level)


async def dry_run_apart(spec: EngineSpec) -> Fit:
    child = await Child.spawn(lambda _: None)
    fit = await child.prepare(f"measured {spec.path}", WorkerCalls.dry_run, spec)
    await child.end()
    return fit


class LocalBackend:
    def __init__(
        self,
        spec: EngineSpec,
        stamps: object,
        child: Child,
        info: ModelInfo,
        on_failure: Callable[[str], object],
    ) -> None:
        self._spec, self._child, self.info = spec, child, info
        self._stamps, self._on_failure = stamps, on_failure
        self.failure: str | None = None
        self._restarts = 0
        self._turns: Turns | None = None
        self._settled = asyncio.Event()
        self._settled.set()
        self._supervisor = asyncio.create_task(self._supervise())

    @classmethod
    async def open(
        cls, spec: EngineSpec, report: ReportProgress, on_failure: Callable[[str], object]
    ) -> "LocalBackend":
        """Returns once the model is loaded, or raises `StartupError`."""
        return cls(spec, file_stamps(spec.path), *await _load(spec, report), on_failure)

    @property
    def is_outdated(self) -> bool:
        # The weights are mapped from the file, so writing to it changes them under the cache.
        return file_stamps(self._spec.path) not in (self._stamps, None)

    async def _supervise(self) -> None:
        crashes = 0
        while True:
            cause = f"The engine stopped: {await asyncio.shield(self._child.ended)}"
            crashes = 1 if self._child.has_finished_a_reply else crashes + 1
            self._settled.clear()
            while crashes < MOST_CRASHES:
                log.error("%s The engine is starting again.", cause)
                # Memory that ran out, or an RPC server that is restarting, may need a moment.
                await asyncio.sleep(2 ** (crashes - 1) - 1)
                try:
                    self._child, _ = await _load(self._spec, lambda _: None)
                    break
                except TapsterError as error:
                    crashes, cause = crashes + 1, str(error)
            else:
                self._stop(
                    f"The engine for {self.info.name} stopped {crashes} times in a row, so it is "
                    f"not started again. {cause}"
                )
                self._on_failure(str(self.failure))
                return
            self._restarts += 1
            self._settled.set()
            if self._turns:
                await self.start_probe(self._turns)

    def _stop(self, reason: str) -> None:
        self.failure = reason
        self._settled.set()

    async def _running(self) -> Child:
        while self.failure is None and self._child.ended.done():
            self._settled.clear()
            await self._settled.wait()
        if self.failure is not None:
            raise Unavailable(self.failure)
        return self._child

    async def start(self, request: EngineRequest) -> Generation:
        return await (await self._running()).start(request)

    async def promote(self, seed: int) -> bool:
        """Whether the background reply with this seed now counts as asked for."""
        return await (await self._running()).call(EngineCalls.promote, seed)

    async def count_tokens(self, text: str, *, add_bos: bool) -> int:
        return await (await self._running()).call(EngineCalls.count_tokens, text, add_bos)

    async def tokenize(self, text: str, *, add_bos: bool, parse_special: bool = True) -> list[int]:
        return await (await self._running()).call(
            EngineCalls.tokenize, text, add_bos, parse_special
        )

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return b"".join(await self.pieces(tokens)).decode(errors="replace")

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        return await (await self._running()).call(EngineCalls.pieces, tokens)

    async def status(self) -> Status:
        status = Status(())
        with suppress(TapsterError):
            status = await self._child.call(EngineCalls.status)
        return replace(
            status, facts=(*status.facts, ("Restarts after a crash", str(self._restarts)))
        )

    async def splices_cuts(self, mode: CacheMode) -> bool:
        return await (await self._running()).call(EngineCalls.splices_cuts, mode)

    async def start_probe(self, turns: Turns) -> None:
        self._turns = turns
        # The next engine will be told.
        with suppress(EngineDied):
            await self._child.call(EngineCalls.start_probe, turns)

    async def forget(self, forgetting: Forgetting) -> None:
        # An engine that has died remembers nothing.
        with suppress(EngineDied):
            await self._child.call(EngineCalls.forget, forgetting)

    async def close(self) -> None:
        self._supervisor.cancel()
        self._stop(SHUTTING_DOWN)
        if not self.is_outdated:
            with suppress(TapsterError, TimeoutError):
                await asyncio.wait_for(self._child.call(EngineCalls.close), _CLOSE_SECONDS)
        await self._child.end()
        await asyncio.wait([self._supervisor])
