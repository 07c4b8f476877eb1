"""Turns a completion's events into a dialect's JSON. A whole answer is the stream, joined."""

from dataclasses import dataclass, field
from typing import Protocol

from tapster.native.errors import Unavailable
from tapster.native.events import Done, Event, Part, Scores, Text, ToolCallPiece
from tapster.presets.settings.forms import Json
from tapster.proxy.serving.completion import Completion


@dataclass(frozen=True)
class Outcome:
    done: Done
    parts: list[Part] = field(default_factory=list)
    scores: Scores | None = None


class Encoder(Protocol):
    def chunks(self, index: int, event: Event) -> list[Json]: ...

    def whole(self, outcomes: list[Outcome]) -> Json | list[Json]: ...


async def whole(completion: Completion, encoder: Encoder) -> Json | list[Json]:
    parts: list[list[Part]] = [[] for _ in range(completion.count)]
    scores: dict[int, Scores] = {}
    outcomes: dict[int, Outcome] = {}
    while item := await completion.next_event():
        index, event = item
        if isinstance(event, Text | ToolCallPiece):
            parts[index].append(event)
        elif isinstance(event, Scores):
            scores[index] = event
        elif isinstance(event, Done):
            outcomes[index] = Outcome(event, parts[index], scores.get(index))
    if len(outcomes) < completion.count:
        raise Unavailable("The request was aborted before all its replies had begun.")
    return encoder.whole([outcomes[index] for index in range(completion.count)])


async def next_chunks(completion: Completion, encoder: Encoder) -> list[Json]:
    """Empty at the end. Losing the wait loses nothing."""
    while item := await completion.next_event():
        if chunks := encoder.chunks(*item):
            return chunks
    return []
