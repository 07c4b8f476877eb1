"""One configured model: loaded or not, and how many requests are using it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from tapster.native.backend import Backend, ModelInfo, Report
from tapster.presets.chat_formats.named import named_format
from tapster.presets.chat_template import ChatTemplate
from tapster.presets.prompting import Prompter
from tapster.presets.sandbox import Sandbox

# The second argument is told why, should the backend stop for good.
Opener = Callable[[Report, Callable[[str], object]], Awaitable[Backend]]


@dataclass(frozen=True)
class Offer:
    # The first is shown until the backend gives its own.
    names: tuple[str, ...]
    # Local models take turns in memory.
    is_local: bool
    # Does what needs no memory, such as a download.
    find: Callable[[], Awaitable[Opener]]
    idle_seconds: float | None = None
    chat_format: str | None = None
    defaults: dict[str, Any] = field(default_factory=dict)


class Slot:
    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.prompter: Prompter | None = None
        # Outlives an unload, so that a frontend's polling loads nothing.
        self.last_prompter: Prompter | None = None
        self.problem: str | None = None
        self.is_loading = False
        self.loaded_share: float | None = None
        self.finding = asyncio.Lock()
        self.users = 0
        self.unused = asyncio.Event()
        self.unused.set()
        self.idle_timer: asyncio.TimerHandle | None = None

    @property
    def info(self) -> ModelInfo | None:
        return self.last_prompter.backend.info if self.last_prompter else None

    @property
    def name(self) -> str:
        return self.info.name if self.info else self.offer.names[0]

    @property
    def is_ready(self) -> bool:
        return self.prompter is not None and self.prompter.backend.failure is None

    def answers_to(self, name: str) -> bool:
        return name.strip().casefold() in map(str.casefold, (self.name, *self.offer.names))

    async def load(
        self, opener: Opener, sandbox: Sandbox, on_failure: Callable[[str], object]
    ) -> None:
        def report(share: float) -> None:
            self.loaded_share = share

        backend = await opener(report, on_failure)
        template = ChatTemplate(backend.info, sandbox, named_format(self.offer.chat_format))
        self.prompter = self.last_prompter = Prompter(template, backend, self.offer.defaults)
        self.problem = None

    async def unload(self) -> None:
        prompter, self.prompter = self.prompter, None
        if prompter:
            await prompter.backend.close()

    def hold(self) -> Prompter:
        assert self.prompter
        self.users += 1
        self.unused.clear()
        if self.idle_timer:
            self.idle_timer.cancel()
        return self.prompter
