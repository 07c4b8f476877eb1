"""One reply: a backend's events, filtered by the rules that its request calls for."""

import time
from dataclasses import replace

from tapster.native.backend import Generation
from tapster.native.events import CallPiece, Done, Event, Part, Text
from tapster.presets import reply_rules
from tapster.presets.prompting import Prepared
from tapster.presets.tools.grammar import callable_tools
from tapster.presets.tools.reader import CallReader


class Reply:
    def __init__(self, prepared: Prepared, generation: Generation) -> None:
        self.prepared, self.generation = prepared, generation
        # With the preset's values in force.
        self.request = request = prepared.request
        self.parts: list[Part] = []
        self.is_queued = True
        # By time.perf_counter. A rule may hold the text back for longer.
        self.first_token_at: float | None = None
        self._opening: list[Part] = [Text(prepared.opening, ())]
        self._calls: CallReader | None = None
        rules: list[reply_rules.Rule] = []
        if prepared.splits_reasoning:
            rules.append(
                reply_rules.Reasoning(is_open=prepared.is_reasoning, keep=request.reasoning)
            )
        if prepared.call_format:
            tools = callable_tools(request)
            self._calls = CallReader(
                prepared.call_format, tools, text_is_free=prepared.text_is_free
            )
            rules.append(self._calls)
        if prepared.rules.drop_unfinished_sentence:
            rules.append(reply_rules.WholeSentences())
        if prepared.rules.letter_by_letter:
            rules.append(reply_rules.Letters())
        self._rules = reply_rules.RuleChain(rules)

    @property
    def text(self) -> str:
        return joined(self.parts).text

    async def next_events(self) -> list[Event]:
        event = await self.generation.next_event()
        self.is_queued = False
        if not isinstance(event, Text | CallPiece | Done):
            return [event]
        if not isinstance(event, Done):
            self.first_token_at = self.first_token_at or time.perf_counter()
        parts = self._opening if isinstance(event, Done) else [*self._opening, event]
        parts, self._opening = self._rules.run(parts, last=isinstance(event, Done)), []
        self.parts += parts
        return [*parts, self._amended(event)] if isinstance(event, Done) else [*parts]

    def _amended(self, done: Done) -> Done:
        if self._calls and self._calls.calls and done.finish in ("eos", "stop"):
            done = replace(done, finish="length" if self._calls.is_cut else "calls")
        return replace(done, cut_tokens=done.cut_tokens + self.prepared.cut_tokens)


def joined(parts: list[Part]) -> Text:
    """The answer without its reasoning, with the tokens of both."""
    texts = [part for part in parts if isinstance(part, Text)]
    tokens = tuple(token for part in texts for token in part.tokens)
    return Text("".join(part.text for part in texts if not part.is_reasoning), tokens)
