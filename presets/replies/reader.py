"""Reads one reply: a backend's events go in, and the caller's events come out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tapster.native.chat import Tool
from tapster.native.events import Done, Event, Part, Text, ToolCallPiece
from tapster.native.request import Thinking
from tapster.presets.families.tools.formats import CallFormat
from tapster.presets.families.tools.reader import CallReader
from tapster.presets.files.schema import ReplyRules
from tapster.presets.replies.filters import (
    FilterChain,
    Letters,
    Reasoning,
    ReplyFilter,
    WholeSentences,
)


@dataclass(frozen=True)
class ReplyFormat:
    """What the prompt tells of the text that will follow it."""

    # Ends the prompt and is shown as the reply's start.
    opening: str = ""
    rules: ReplyRules = field(default_factory=ReplyRules)
    # Set if reasoning is to be told from the answer. It holds from the start of `opening`.
    thinking: Thinking | None = None
    keeps_reasoning: bool = True
    # Set if the text may hold calls to `tools`.
    call_format: CallFormat | None = None
    tools: tuple[Tool, ...] = ()
    text_is_free: bool = True


class ReplyReader:
    def __init__(self, form: ReplyFormat) -> None:
        self._opening: list[Part] = [Text(form.opening, ())]
        self._calls: CallReader | None = None
        filters: list[ReplyFilter] = []
        if form.thinking:
            filters.append(Reasoning(form.thinking, keep=form.keeps_reasoning))
        if form.call_format:
            self._calls = CallReader(form.call_format, form.tools, text_is_free=form.text_is_free)
            filters.append(self._calls)
        if form.rules.drop_unfinished_sentence:
            filters.append(WholeSentences())
        if form.rules.letter_by_letter:
            filters.append(Letters())
        self._filters = FilterChain(filters)

    def read(self, event: Event) -> list[Event]:
        if isinstance(event, Text | ToolCallPiece):
            return [*self._filters.run([*self._take_opening(), event], last=False)]
        if isinstance(event, Done):
            return [*self._filters.run(self._take_opening(), last=True), self._with_calls(event)]
        return [event]

    def _take_opening(self) -> list[Part]:
        opening, self._opening = self._opening, []
        return opening

    def _with_calls(self, done: Done) -> Done:
        if self._calls and self._calls.calls and done.finish in ("eos", "stop"):
            return replace(done, finish="length" if self._calls.is_cut else "calls")
        return done


def joined(parts: Sequence[Part]) -> Text:
    """The answer without its reasoning, with the tokens of both."""
    texts = [part for part in parts if isinstance(part, Text)]
    tokens = tuple(token for part in texts for token in part.tokens)
    return Text("".join(part.text for part in texts if not part.is_reasoning), tokens)
