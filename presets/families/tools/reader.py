"""Takes a reply apart into text and calls, however it is cut into pieces."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import regex

from tapster.native.chat import Tool
from tapster.native.events import Part, Text, ToolCallPiece
from tapster.native.sampling.lark import any_of
from tapster.presets.families.tools.argument_readers import ArgumentReader, argument_reader
from tapster.presets.families.tools.formats import CallFormat, fixed_start, heads_pattern


class CallReader:
    def __init__(self, form: CallFormat, tools: Sequence[Tool], *, text_is_free: bool) -> None:
        self._tools = {tool.name: tool for tool in tools}
        # One name may begin with another, and a head may end with the name.
        name = f"(?P<name>{any_of(self._tools)})(?=[^A-Za-z0-9_.-])"

        def compiled(gap: str, heads: Sequence[str]) -> regex.Pattern[str]:
            return regex.compile(f"{gap}(?:{heads_pattern(heads, name) or '(?!)'})")

        self._form = form
        self._opening = compiled(r"\s{0,2}", form.first)
        # The spaces ahead of a call belong to the markup.
        self._later = compiled(r"\s{0,4}", form.later) if text_is_free and form.later else None
        self._next = compiled("", form.next)
        self._held = ""
        self._step = self._at_start
        self._arguments: ArgumentReader | None = None
        self.calls = 0

    @property
    def is_cut(self) -> bool:
        return self._step == self._in_arguments

    def feed(self, part: Text) -> list[Part]:
        if part.is_reasoning:
            return [part]
        self._held += part.text
        parts: list[Part] = [replace(part, text="")]
        step = None
        while step != self._step and self._held:
            step = self._step
            parts += step()
        return parts

    def flush(self) -> list[Part]:
        if self._step == self._at_start:
            starts = [fixed_start(head) for head in self._form.first]
            is_markup = self._form.text_start or self._held.startswith(tuple(starts))
        else:
            is_markup = self._step != self._in_text
        is_markup = is_markup or (self._form.trigger and self._form.trigger in self._held)
        return [] if is_markup else [Text(self._take(len(self._held)), ())]

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        return text

    def _at_start(self) -> list[Part]:
        text_start = self._form.text_start
        if text_start and self._held.startswith(text_start):
            self._take(len(text_start))
        elif found := self._opening.match(self._held, partial=True):
            return [] if found.partial else self._begin(found)
        elif text_start.startswith(self._held):
            return []
        self._step = self._in_text
        return []

    def _in_text(self) -> list[Part]:
        found = self._later.search(self._held, partial=True) if self._later else None
        if found and not found.partial:
            return [Text(self._held[: found.start()], ()), *self._begin(found)]
        return [Text(self._take(found.start() if found else len(self._held)), ())]

    def _begin(self, head: regex.Match[str]) -> list[Part]:
        self._take(head.end())
        self._step = self._in_arguments
        self._arguments = argument_reader(self._form, self._tools[head["name"]])
        self.calls += 1
        return [ToolCallPiece(self.calls - 1, "", f"call_{secrets.token_hex(12)}", head["name"])]

    def _in_arguments(self) -> list[Part]:
        assert self._arguments
        arguments = self._arguments.feed(self._take(len(self._held)))
        if self._arguments.has_ended:
            self._step, self._held = self._between_calls, self._arguments.held
        return [ToolCallPiece(self.calls - 1, arguments)] if arguments else []

    def _between_calls(self) -> list[Part]:
        found = self._next.match(self._held)
        return self._begin(found) if found else []
