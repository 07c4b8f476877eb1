"""The grammar that holds a reply to text or to well-formed calls."""

import json
from collections.abc import Sequence

from tapster.native.chat import Tool, ToolUse
from tapster.native.errors import RequestError
from tapster.native.request import Constraint
from tapster.native.sampling import lark
from tapster.native.sampling.lark import escaped
from tapster.presets.families.tools.argument_rules import argument_rules
from tapster.presets.families.tools.formats import CallFormat, fixed_start, heads_pattern

_ANY = "(?s:.*)"
_GAP = "[ \\n]{0,2}"


def tool_constraint(
    use: ToolUse,
    own: Constraint | None,
    form: CallFormat,
    stops: Sequence[str],
    thought_starts: Sequence[str] = (),
) -> Constraint | None:
    """`own` is the caller's constraint. Reasoning, if it may come first, has `thought_starts`."""
    tools = use.callable_tools
    if not tools:
        return own or _without_calls(form, stops, thought_starts)
    if own and own.kind != "json":
        raise RequestError("cannot be combined with tools; only a JSON schema can", own.field)
    rules = [
        rule for n, tool in enumerate(tools) for rule in argument_rules(f"args{n}", tool, form)
    ]
    rules.append(f"rest: {_rest(use, form)}")
    # Where text has no opening of its own, a call at the start is one that follows empty text.
    is_covered = use.tool_choice == "auto" and not (own or form.opening)
    gap = _GAP if thought_starts else ""
    ways = [] if is_covered else [f"({_calls(form.first, tools, gap)}) rest"]
    if use.tool_choice == "auto":
        text_start = lark.literal(form.text_start) + " " if form.text_start else ""
        ways.append(f"{text_start}answer")
        rules += (
            [f"answer: {lark.json_value(json.loads(own.source))}"]
            if own
            else _text(form, tools, thought_starts)
        )
    source = "\n".join([f"start: {' | '.join(ways)}", *rules])
    if len(source) > 2**20:
        raise RequestError("their schemas are over the limit of 1 MiB", "tools")
    return Constraint(kind="lark", source=source, field="tools", markup=(*form.markup, *stops))


def _without_calls(
    form: CallFormat, stops: Sequence[str], thought_starts: Sequence[str]
) -> Constraint | None:
    if not form.trigger:
        return None
    text = (
        f"{_free_text(form, thought_starts)} & ~{lark.pattern(_ANY + escaped(form.trigger) + _ANY)}"
    )
    return Constraint(
        kind="lark", source=f"start: TEXT\n{text}", field="tools", markup=tuple(stops)
    )


def _rest(use: ToolUse, form: CallFormat) -> str:
    """What follows the first call's arguments."""
    several = form.next and use.parallel_calls and not use.named_tool
    more = f"({_calls(form.next, use.callable_tools)})*" if several else '""'
    ending = lark.pattern(heads_pattern(form.end, "")) if form.end else ""
    # Only its end tells that a call with fields has no further one.
    if form.arguments == "tagged":
        return f"{more} {ending}"
    return f"{more} {ending}?" if several and ending else more


def _calls(heads: Sequence[str], tools: Sequence[Tool], gap: str = "") -> str:
    return " | ".join(
        f"{lark.pattern(f'{gap}({heads_pattern(heads, escaped(tool.name))})')} args{number}"
        for number, tool in enumerate(tools)
    )


def _free_text(form: CallFormat, thought_starts: Sequence[str]) -> str:
    """Any text that does not begin as something else does."""
    barred = [*thought_starts, *(() if form.text_start else map(fixed_start, form.opening))]
    rule = f"TEXT: /{_ANY}/"
    return f"{rule} & ~{lark.pattern(_GAP + lark.any_of(barred) + _ANY)}" if barred else rule


def _text(form: CallFormat, tools: Sequence[Tool], thought_starts: Sequence[str]) -> list[str]:
    """Free text, which turns into calls at the format's trigger."""
    text = _free_text(form, thought_starts)
    if not form.trigger:
        return [text, "answer: TEXT"]
    rests = [head.removeprefix(form.trigger) for head in form.later]
    return [
        text,
        f"triggered[lazy]: TEXT {lark.literal(form.trigger)}",
        f"answer: TEXT | triggered ({_calls(rests, tools)}) rest",
    ]
