"""One running reply: a backend's events, passed through its reader."""

import time
from dataclasses import replace

from tapster.native.backend import Generation
from tapster.native.events import Done, Event, Part, Text, ToolCallPiece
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

    def cancel(self) -> None:
        self._generation.cancel()

    async def next_events(self) -> list[Event]:
        event = await self._generation.next_event()
        self.is_queued = False
        if isinstance(event, Text | ToolCallPiece):
            self.first_token_at = self.first_token_at or time.perf_counter()
        elif isinstance(event, Done):
            event = replace(event, cut_tokens=event.cut_tokens + self._cut_tokens)
        events = self._reader.read(event)
        self._parts += [part for part in events if isinstance(part, Text | ToolCallPiece)]
        return events
