"""Turn a call's arguments into JSON as they arrive. The grammar has made sure of their form."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress

import regex

from tapster.native.chat import Tool
from tapster.native.sampling.phrases import Phrases
from tapster.presets.families.tools import schemas
from tapster.presets.families.tools.formats import GEMMA_QUOTE, CallFormat, heads_pattern

_GEMMA_WORD = regex.compile(
    r"(?P<key>[^:,{}\[\]<]+):|(?P<scalar>[^:,{}\[\]<]+)(?=[,}\]])|(?P<mark>[{}\[\],])"
)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ArgumentReader(ABC):
    def __init__(self) -> None:
        # Once the arguments have ended, this is the text that follows them.
        self.held = ""
        self.has_ended = False

    def feed(self, text: str) -> str:
        self.held += text
        written = []
        while self.held and not self.has_ended and (step := self._step()) is not None:
            written.append(step)
        return "".join(written)

    @abstractmethod
    def _step(self) -> str | None:
        """Takes some of the held text and gives its JSON, or None if more must come first."""

    def _take(self, count: int) -> str:
        text, self.held = self.held[:count], self.held[count:]
        return text

    def _text_up_to(self, end: str) -> tuple[str | None, bool]:
        """The next part of a bare text as the inside of a JSON string, and whether it ends."""
        if end in self.held:
            return _quoted(self._take(self.held.index(end) + len(end)).removesuffix(end))[1:], True
        safe = Phrases([end]).possible_start(self.held)
        return _quoted(self._take(safe))[1:-1] if safe else None, False


class _Json(ArgumentReader):
    def __init__(self) -> None:
        super().__init__()
        self._depth = 0
        self._in_string = self._escaped = False

    def _step(self) -> str:
        for index, character in enumerate(self.held):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.has_ended = True
                    return self._take(index + 1)
        return self._take(len(self.held))


class _Gemma(ArgumentReader):
    def __init__(self) -> None:
        super().__init__()
        self._depth = 0
        self._in_text = False

    def _step(self) -> str | None:
        if self._in_text:
            text, is_last = self._text_up_to(GEMMA_QUOTE)
            self._in_text = not is_last
            return text
        if self.held.startswith(GEMMA_QUOTE):
            self._take(len(GEMMA_QUOTE))
            self._in_text = True
            return '"'
        if not (word := _GEMMA_WORD.match(self.held)):
            return None
        written = self._take(word.end())
        if word["key"]:
            return f"{_quoted(word['key'])}: "
        self._depth += {"{": 1, "}": -1}.get(written, 0)
        self.has_ended = not self._depth
        return ", " if written == "," else written


class _Tagged(ArgumentReader):
    def __init__(self, form: CallFormat, tool: Tool) -> None:
        super().__init__()
        self._form, self._schema = form, tool.parameters
        text, other = (
            heads_pattern([field], '(?P<key>[^<>"\n]+)') or "(?!)"
            for field in (form.text_field, form.json_field)
        )
        self._field_start = regex.compile(f"(?P<text>{text})|{other}")
        # The kind of the value that is being read, if one is.
        self._kind = ""
        self._separator = "{"

    def _step(self) -> str | None:
        if not self._kind:
            return self._between_fields()
        end = self._form.field_end
        if self._kind == "text":
            text, is_last = self._text_up_to(end)
            self._kind = "" if is_last else self._kind
            return text
        # Inside a JSON string, the field's end is only text.
        for found in regex.finditer(regex.escape(end), self.held):
            value = self._as_json(self.held[: found.start()])
            if value is not None:
                self._take(found.end())
                self._kind = ""
                return value
        return None

    def _as_json(self, text: str) -> str | None:
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if self._kind == "json" or not isinstance(value, str):
                return json.dumps(value, ensure_ascii=False, allow_nan=False)
        return None if self._kind == "json" else _quoted(text)

    def _between_fields(self) -> str | None:
        start = self._field_start.match(self.held, partial=True)
        if start is None:
            self.has_ended = True
            return "{}" if self._separator == "{" else "}"
        if start.partial:
            return None
        self._take(start.end())
        key, listed = start["key"], schemas.properties(self._schema)
        self._kind = schemas.value_kind(listed.get(key), self._schema)
        if self._form.json_field and key in listed:
            self._kind = "text" if start["text"] else "json"
        elif self._form.json_field and start["text"]:
            self._kind = "text"
        separator, self._separator = self._separator, ", "
        return f"{separator}{_quoted(key)}: " + ('"' if self._kind == "text" else "")


def argument_reader(form: CallFormat, tool: Tool) -> ArgumentReader:
    if form.arguments == "tagged":
        return _Tagged(form, tool)
    return _Gemma() if form.arguments == "gemma" else _Json()
