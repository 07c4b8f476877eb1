"""What every dialect calls: starts replies on the backend and keeps track of them."""

import logging
import time
from dataclasses import replace

from tapster.native.backend import Backend, Generation
from tapster.native.errors import Unavailable
from tapster.native.events import Done, Event, Text
from tapster.native.request import Request
from tapster.presets.chat_template import ChatTemplate
from tapster.presets.prompting import with_prompt
from tapster.presets.sandbox import Sandbox

log = logging.getLogger(__name__)


class Service:
    def __init__(self) -> None:
        self._loaded: tuple[Backend, ChatTemplate] | None = None
        self._reason = "The model is still loading. Try again in a moment."
        self._sandbox = Sandbox()
        self.started = time.monotonic()
        self.active: set[Reply] = set()
        self.finished = 0
        self.last: Done | None = None

    def attach(self, backend: Backend) -> None:
        self._loaded = backend, ChatTemplate(backend.info, self._sandbox)

    def detach(self, reason: str) -> None:
        self._loaded, self._reason = None, reason
        self._sandbox.close()

    def require_ready(self) -> tuple[Backend, ChatTemplate]:
        if self._loaded is None:
            raise Unavailable(self._reason)
        return self._loaded

    @property
    def backend(self) -> Backend:
        return self.require_ready()[0]

    @property
    def template(self) -> ChatTemplate:
        return self.require_ready()[1]

    async def start(self, request: Request) -> "Reply":
        """The caller must read the reply to its end, also after cancelling it."""
        backend, template = self.require_ready()
        request, cut_tokens = await with_prompt(request, template, backend)
        return Reply(self, await backend.start(request), cut_tokens)


class Reply:
    def __init__(self, service: Service, generation: Generation, cut_tokens: int) -> None:
        self._service = service
        self._generation = generation
        self._cut_tokens = cut_tokens
        self.is_queued = True
        self.texts: list[Text] = []
        service.active.add(self)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.texts)

    async def next_event(self) -> Event:
        event = await self._generation.next_event()
        self.is_queued = False
        if isinstance(event, Text):
            self.texts.append(event)
        elif isinstance(event, Done):
            event = replace(event, cut_tokens=event.cut_tokens + self._cut_tokens)
            self._service.finished += 1
            self._service.last = event
            self.close()
            log.info("%s", _log_line(event))
        return event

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
