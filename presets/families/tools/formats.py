"""The call formats, as formats.toml describes them."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from tapster.native.frozen import Frozen
from tapster.native.sampling.lark import escaped

GEMMA_QUOTE = '<|"|>'
# Each hole's pattern, and what fills it in an example.
_HOLES = {
    "ID": ("[A-Za-z0-9]{9}", "abcDEF123"),
    "INDEX": ("[0-9]{1,4}", "0"),
    "TYPE": ("[a-z]{4,7}", "object"),
    "GAP": (r"\n{0,2}", ""),
    "HINT": (r"(?: ?<\|constrain\|> ?[a-z]{1,8}| [a-z]{1,8})?", ""),
}
_HOLE = re.compile(r"(NAME|KEY|INDEX|TYPE|GAP|HINT|(?<![A-Z_])ID)")


class CallFormat(Frozen):
    name: str
    text_start: str = ""
    opening: tuple[str, ...] = ()
    trigger: str = ""
    later: tuple[str, ...] = ()
    next: tuple[str, ...] = ()
    end: tuple[str, ...] = ()
    arguments: Literal["json", "tagged", "gemma"] = "json"
    text_field: str = ""
    json_field: str = ""
    field_end: str = ""
    # Whether the template wants a call's arguments as JSON text, and not as an object.
    arguments_as_text: bool = False
    id_layout: str = ""

    @property
    def first(self) -> tuple[str, ...]:
        return self.opening or self.later

    @property
    def markup(self) -> tuple[str, ...]:
        fields = (self.text_field, self.json_field, self.field_end)
        quote = GEMMA_QUOTE if self.arguments == "gemma" else ""
        return (self.text_start, *self.opening, *self.later, *self.next, *self.end, *fields, quote)

    def written(self, key: str, text: str) -> str:
        """The arguments of a call that has one, which is text."""
        if self.arguments == "tagged":
            return self.text_field.replace("KEY", key) + text + self.field_end
        if self.arguments == "gemma":
            return f"{{{key}:{GEMMA_QUOTE}{text}{GEMMA_QUOTE}}}"
        return json.dumps({key: text})

    def call_pattern(self, name: str, key: str, text: str) -> str:
        heads = heads_pattern((*self.later, *self.opening), escaped(name))
        return f"(?:{heads}){heads_pattern([self.written(key, text)], '')}"

    def example(self, name: str, key: str, text: str) -> str:
        fillings = {hole: filling for hole, (_, filling) in _HOLES.items()} | {"NAME": name}
        call = self.first[0] + self.written(key, text) + "".join(self.end[:1])
        return _HOLE.sub(lambda hole: fillings[hole[0]], call)


def heads_pattern(heads: Iterable[str], name_pattern: str) -> str:
    """`name_pattern` stands for the name of the tool, or of the argument."""
    holes = {hole: pattern for hole, (pattern, _) in _HOLES.items()}
    holes |= {"NAME": name_pattern, "KEY": name_pattern}
    return "|".join(
        "".join(holes.get(part) or escaped(part) for part in _HOLE.split(head)) for head in heads
    )


def fixed_start(head: str) -> str:
    return _HOLE.split(head)[0]


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
FORMATS = {name: CallFormat(name=name, **table) for name, table in _TABLES.items()}
# Tapster writes this one itself, so no template is searched for it.
GENERIC = FORMATS["generic"]
