"""One running reply: a backend's events, passed through its reader."""

import time
from dataclasses import replace

from tapster.native.backend import Generation
from tapster.native.events import Done, Event, Part, Progress, Text, ToolCallPiece
from tapster.presets.building.builder import PreparedRequest
from tapster.presets.replies.reader import ReplyReader, joined


class Reply:
    def __init__(self, prepared: PreparedRequest, generation: Generation) -> None:
        self._generation = generation
        self._reader = ReplyReader(prepared.reply_format)
        self._cut_tokens = prepared.cut_tokens
        # With the preset's values in force.
        self.request = prepared.request
        self.preset, self.lore = prepared.preset, prepared.lore
        self.reason, self.variables = prepared.reason, prepared.variables
        self._parts: list[Part] = []
        self.is_queued = True
        self._progress: Progress | None = None
        # By time.perf_counter. A filter may hold the text back for longer.
        self.first_token_at: float | None = None

    @property
    def written(self) -> Text:
        return joined(self._parts)

    @property
    def text(self) -> str:
        return self.written.text

    @property
    def prompt_text(self) -> str:
        return self._generation.prompt_text

    @property
    def reading(self) -> str | None:
        """How far its prompt has got, while that is being evaluated."""
        done = self._progress
        if self.first_token_at or not done or done.processed >= done.total:
            return None
        line = f"{done.processed} of {done.total} tokens"
        if (evaluated := done.processed - done.cached) > 0:
            line += (
                f", about {(done.total - done.processed) * done.seconds / evaluated:.0f} s to go"
            )
        return line

    def cancel(self) -> None:
        self._generation.cancel()

    async def next_events(self) -> list[Event]:
        event = await self._generation.next_event()
        self.is_queued = False
        if isinstance(event, Text | ToolCallPiece):
            self.first_token_at = self.first_token_at or time.perf_counter()
        elif isinstance(event, Progress):
            self._progress = event
        elif isinstance(event, Done):
            event = replace(event, cut_tokens=event.cut_tokens + self._cut_tokens)
        events = self._reader.read(event)
        self._parts += [part for part in events if isinstance(part, Text | ToolCallPiece)]
        return events
