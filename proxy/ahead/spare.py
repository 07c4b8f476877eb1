"""Another reply to a chat's last request, written before the user swipes."""

import secrets
from dataclasses import replace

from tapster.native.backend import EventQueue, Generation
from tapster.native.events import Done, Event
from tapster.native.request import Background, EngineRequest


class Spare:
    """Once it has been promoted, it is the generation of whoever swiped."""

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        # Kept through interruptions. A new draw each time would favour the short replies.
        self.seed = secrets.randbelow(2**31)
        background = Background(need="likely", reply_seed=self.seed)
        self.in_background = request.model_copy(update={"background": background})
        self.events, self.prompt_text = EventQueue(), ""
        self.generation: Generation | None = None
        self.is_taken = False

    def begin(self, generation: Generation) -> None:
        self.generation, self.prompt_text = generation, generation.prompt_text
        self.events = EventQueue()

    async def next_event(self) -> Event:
        event = await self.events.next_event()
        if not isinstance(event, Done):
            return event
        # The one who asks has waited for no prompt.
        usage = event.usage
        moved = usage.moved_tokens and usage.prompt_tokens - usage.exact_tokens
        usage = replace(usage, exact_tokens=usage.prompt_tokens - moved, moved_tokens=moved)
        usage = replace(
            usage, evaluated_tokens=0, queue_seconds=0, prompt_seconds=0, cache_seconds=0
        )
        return replace(event, usage=usage)

    def cancel(self) -> None:
        if self.generation:
            self.generation.cancel()
