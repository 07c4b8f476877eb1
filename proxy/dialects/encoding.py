"""Turns an answer's events into a dialect's JSON. A whole answer is the stream, joined."""

from dataclasses import dataclass, field
from typing import Protocol

from tapster.native.errors import Unavailable
from tapster.native.events import CallPiece, Done, Event, Part, Scores, Text
from tapster.presets.fields.forms import Json
from tapster.presets.serving.answer import Answer


@dataclass(frozen=True)
class Outcome:
    done: Done
    parts: list[Part] = field(default_factory=list)
    scores: Scores | None = None


class Encoder(Protocol):
    def chunks(self, index: int, event: Event) -> list[Json]: ...

    def whole(self, outcomes: list[Outcome]) -> Json: ...


async def whole(answer: Answer, encoder: Encoder) -> Json:
    parts: list[list[Part]] = [[] for _ in range(answer.count)]
    scores: dict[int, Scores] = {}
    outcomes: dict[int, Outcome] = {}
    while item := await answer.next_event():
        index, event = item
        if isinstance(event, Text | CallPiece):
            parts[index].append(event)
        elif isinstance(event, Scores):
            scores[index] = event
        elif isinstance(event, Done):
            outcomes[index] = Outcome(event, parts[index], scores.get(index))
    if len(outcomes) < answer.count:
        raise Unavailable("The request was aborted before all its replies had begun.")
    return encoder.whole([outcomes[index] for index in range(answer.count)])


async def next_chunks(answer: Answer, encoder: Encoder) -> list[Json]:
    """Empty at the end. Losing the wait loses nothing."""
    while item := await answer.next_event():
        if chunks := encoder.chunks(*item):
            return chunks
    return []
