"""The grammar that holds a reply to text or to well-formed calls."""

import json
from collections.abc import Sequence
from typing import Any

from tapster.native.chat import Tool, ToolUse
from tapster.native.errors import RequestError
from tapster.native.request import Constraint
from tapster.native.sampling import lark
from tapster.presets.families.tools.formats import CallFormat, escaped, heads_pattern

_ANY = "(?s:.*)"
_THINK = r"\s*<think>"


def tool_constraint(
    use: ToolUse,
    own: Constraint | None,
    form: CallFormat,
    stops: Sequence[str],
    *,
    may_think: bool,
    is_open: bool,
) -> Constraint | None:
    """`own` is the caller's constraint. `is_open` says that a <think> block has begun."""
    tools = use.callable_tools
    if not tools:
        if own or not form.trigger:
            return own
        source = (
            f"start: TEXT\nTEXT: /{_ANY}/ & ~{lark.pattern(_ANY + escaped(form.trigger) + _ANY)}"
        )
        return Constraint(kind="lark", source=source, field="tools", markup=tuple(stops))
    if own and own.kind != "json":
        raise RequestError("cannot be combined with tools; only a JSON schema can", own.field)
    several = form.next and use.parallel_calls and not use.named_tool
    rules = [
        f"args{n}: {lark.json_value(_closed(tool.parameters))}" for n, tool in enumerate(tools)
    ]
    ending = f" {lark.pattern(heads_pattern(form.end, ''))}?" if form.end else ""
    rules.append(f"rest: ({_calls(form.next, tools)})*{ending}" if several else 'rest: ""')
    # Where text has no opening of its own, a call at the start is one that follows empty text.
    is_covered = use.tool_choice == "auto" and not (own or form.opening)
    ways = [] if is_covered else [f"({_calls(form.first, tools, after_thought=may_think)}) rest"]
    if use.tool_choice == "auto":
        text_start = lark.literal(form.text_start) + " " if form.text_start else ""
        ways.append(f"{text_start}answer")
        rules += (
            [f"answer: {lark.json_value(json.loads(own.source))}"]
            if own
            else _text(form, tools, may_think)
        )
    if may_think:
        rules.append(
            f"thought[lazy]: {lark.pattern(('' if is_open else _THINK) + _ANY + '</think>')}"
        )
    thought = "thought " if is_open else "thought? " if may_think else ""
    source = "\n".join([f"start: {thought}({' | '.join(ways)})", *rules])
    if len(source) > 2**20:
        raise RequestError("their schemas are over the limit of 1 MiB", "tools")
    markup = (*form.markup, *stops, "<think></think>")
    return Constraint(kind="lark", source=source, field="tools", markup=markup)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes no argument that it does not list, unless its schema says so."""
    listed, required = schema.get("properties"), schema.get("required", [])
    is_simple = schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref", "minProperties"})
    if is_simple and isinstance(listed, dict) and all(name in listed for name in required):
        return {"additionalProperties": False, **schema}
    return schema


def _calls(heads: Sequence[str], tools: Sequence[Tool], *, after_thought: bool = False) -> str:
    gap = r"\n{0,2}" if after_thought else ""
    return " | ".join(
        f"{lark.pattern(f'{gap}({heads_pattern(heads, escaped(tool.name))})')} args{number}"
        for number, tool in enumerate(tools)
    )


def _text(form: CallFormat, tools: Sequence[Tool], may_think: bool) -> list[str]:
    """Free text, which turns into calls at the format's trigger."""
    barred = [_THINK] if may_think else []
    if not form.text_start:
        barred += [r"\n{0,2}" + escaped(head.partition("NAME")[0]) for head in form.opening]
    text = f"TEXT: /{_ANY}/" + "".join(f" & ~{lark.pattern(start + _ANY)}" for start in barred)
    if not form.trigger:
        return [text, "answer: TEXT"]
    rests = [head.removeprefix(form.trigger) for head in form.later]
    return [
        text,
        f"triggered[lazy]: TEXT {lark.literal(form.trigger)}",
        f"answer: TEXT | triggered ({_calls(rests, tools)}) rest",
    ]
