"""What every dialect calls: starts replies on the backend and keeps track of them."""

import logging
import time
from collections import deque
from dataclasses import replace

from tapster.native.backend import Backend, Generation
from tapster.native.errors import Unavailable
from tapster.native.events import Done, Event, Progress, Text
from tapster.native.request import Request
from tapster.presets.chat_template import ChatTemplate
from tapster.presets.files.library import Library
from tapster.presets.prompting import Prepared, Prompter
from tapster.presets.sandbox import Sandbox

log = logging.getLogger(__name__)


class Service:
    def __init__(self, library: Library) -> None:
        self.library = library
        self._prompter: Prompter | None = None
        self._reason = "The model is still loading. Try again in a moment."
        self._sandbox = Sandbox()
        self.started = time.monotonic()
        self.active: set[Reply] = set()
        self.finished = 0
        self.last: Done | None = None
        self.last_generation: Generation | None = None

    def attach(self, backend: Backend) -> None:
        self._prompter = Prompter(self.library, ChatTemplate(backend.info, self._sandbox), backend)

    def detach(self, reason: str) -> None:
        self._prompter, self._reason = None, reason
        self._sandbox.close()

    def require_ready(self) -> Prompter:
        if self._prompter is None:
            raise Unavailable(self._reason)
        return self._prompter

    @property
    def backend(self) -> Backend:
        return self.require_ready().backend

    @property
    def template(self) -> ChatTemplate:
        return self.require_ready().template

    async def start(self, request: Request) -> "Reply":
        """The caller must read the reply to its end, also after cancelling it."""
        prepared = await self.require_ready().prepare(request)
        self.last_generation = generation = await self.backend.start(prepared.request)
        return Reply(self, generation, prepared)


class Reply:
    def __init__(self, service: Service, generation: Generation, prepared: Prepared) -> None:
        self._service = service
        self._generation = generation
        self._prepared = prepared
        self._opening = [Text(prepared.opening, ())]
        self._ready: deque[Event] = deque()
        # With the preset's values in force.
        self.request = prepared.request
        self.is_queued = True
        self.texts: list[Text] = []
        service.active.add(self)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.texts if not part.is_reasoning)

    async def next_event(self) -> Event:
        while not self._ready:
            self._take(await self._generation.next_event())
        return self._ready.popleft()

    def _take(self, event: Event) -> None:
        self.is_queued = False
        if isinstance(event, Progress):
            self._ready.append(event)
            return
        parts = [*self._opening, event] if isinstance(event, Text) else self._opening
        parts, self._opening = self._prepared.rules.run(parts, last=isinstance(event, Done)), []
        self.texts += parts
        self._ready += parts
        if isinstance(event, Done):
            self._finish(replace(event, cut_tokens=event.cut_tokens + self._prepared.cut_tokens))

    def _finish(self, done: Done) -> None:
        self._ready.append(done)
        self._service.finished += 1
        self._service.last = done
        self.close()
        log.info("%s Preset: %s.", _log_line(done), self._prepared.preset or "none")

    def cancel(self) -> None:
        self._generation.cancel()

    def close(self) -> None:
        self.cancel()
        self._service.active.discard(self)


def _log_line(done: Done) -> str:
    usage = done.usage
    line = (
        f"Prompt of {usage.prompt_tokens} tokens: {usage.exact_tokens} exact, "
        f"{usage.moved_tokens} moved, {usage.evaluated_tokens} evaluated in "
        f"{usage.prompt_seconds:.2f} s. Reply of {usage.reply_tokens}"
    )
    if usage.seconds_per_reply_token:
        line += f" at {1 / usage.seconds_per_reply_token:.1f} tokens/s"
    line += f" ({done.finish})."
    if done.cut_tokens:
        line += f" The oldest {done.cut_tokens} tokens were cut to fit."
    if usage.no_splice_reason:
        line += f" Not spliced: {usage.no_splice_reason}."
    return line
