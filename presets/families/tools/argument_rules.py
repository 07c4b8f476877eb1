"""The rules of a grammar for one tool's arguments, in each of the notations that models use."""

import json
from typing import Any

from tapster.native.chat import Tool
from tapster.native.errors import RequestError
from tapster.native.sampling import lark
from tapster.presets.families.tools import schemas
from tapster.presets.families.tools.formats import GEMMA_QUOTE, CallFormat, heads_pattern
from tapster.presets.settings.forms import Json

_ANY_KEY = "[A-Za-z0-9_.-]{1,64}"
_SCALARS = ("integer", "number", "boolean", "null")
_ANY_VALUE = {"type": ["string", "object", "array", *_SCALARS[1:]]}


def argument_rules(name: str, tool: Tool, form: CallFormat) -> list[str]:
    """The rule called `name` matches the whole of a call's arguments."""
    schema = schemas.closed(tool.parameters)
    if form.arguments == "tagged":
        return _tagged(name, schema, form)
    if form.arguments == "gemma":
        rules = _GemmaRules(name, schema)
        return [f"{name}: {rules.value(schema)}", *rules.lines]
    return [f"{name}: {lark.json_value(schema)}"]


def _checked(key: str, barred: str) -> str:
    if not key or any(character in barred for character in key):
        raise RequestError(f"this model cannot write an argument named {key[:40]!r}", "tools")
    return key


def _tagged(name: str, root: Json, form: CallFormat) -> list[str]:
    end, definitions = lark.escaped(form.field_end), root.keys() & {"$defs", "definitions"}
    lines, fields = [], []

    def head(field: str, key_pattern: str) -> str:
        return lark.pattern(heads_pattern([field], key_pattern))

    for number, (key, listed) in enumerate(schemas.properties(root).items()):
        rule, schema = f"{name}_{number}", schemas.resolved(listed, root)
        kind, key_pattern = schemas.value_kind(schema, root), lark.escaped(_checked(key, '<>"\n'))
        ways = []
        if kind != "json":
            values = schemas.choices(schema)
            texts = [value for value in values or () if isinstance(value, str)]
            if not form.json_field:
                texts += [json.dumps(value) for value in values or () if not isinstance(value, str)]
            text = lark.any_of(texts) if values else schemas.text_pattern(schema)
            lines.append(f"{rule}_text[lazy]: {lark.pattern(text + end)}")
            ways.append(f"{head(form.text_field, key_pattern)} {rule}_text")
        if kind == "json" or (kind == "either" and form.json_field):
            value = lark.json_value(schema | {part: root[part] for part in definitions})
            start = head(form.json_field or form.text_field, key_pattern)
            ways.append(f"{start} {rule}_json {lark.literal(form.field_end)}")
            lines.append(f"{rule}_json: {value}")
        lines.append(f"{rule}: {' | '.join(ways)}")
        fields.append(rule if key in schemas.required_names(root) else f"{rule}?")
    if schemas.takes_unlisted(root):
        lines.append(f"{name}_other[lazy]: {lark.pattern('(?s:.*)' + end)}")
        starts = (head(field, _ANY_KEY) for field in (form.text_field, form.json_field) if field)
        fields.append(f"(({' | '.join(starts)}) {name}_other)*")
    return [f"{name}: {' '.join(fields) or lark.literal('')}", *lines]


def _in_gemma_notation(value: Any) -> str:
    match value:
        case str():
            return GEMMA_QUOTE + value + GEMMA_QUOTE
        case list():
            return f"[{','.join(map(_in_gemma_notation, value))}]"
        case dict():
            pairs = (f"{key}:{_in_gemma_notation(value[key])}" for key in sorted(value))
            return f"{{{','.join(pairs)}}}"
    return json.dumps(value)


class _GemmaRules:
    """Gemma 4 writes keys bare and in sorted order, and text between two tokens with no escapes."""

    def __init__(self, name: str, root: Json) -> None:
        self._name, self._root = name, root
        self._rules: dict[str, str] = {}
        self.lines: list[str] = []

    def value(self, listed: Any) -> str:
        """The name of the rule for this schema."""
        schema = schemas.resolved(listed, self._root)
        known_as = json.dumps(schema)
        if known_as not in self._rules:
            rule = self._rules[known_as] = f"{self._name}_{len(self._rules)}"
            self._define(rule, schema)
        return self._rules[known_as]

    def _define(self, rule: str, schema: Json) -> None:
        kind = schema.get("type") or ("object" if "properties" in schema else None)
        if values := schemas.choices(schema):
            body = " | ".join(lark.literal(_in_gemma_notation(value)) for value in values)
        elif options := schemas.options(schema):
            body = " | ".join(map(self.value, options))
        elif kind == "string":
            quote = lark.escaped(GEMMA_QUOTE)
            rule, body = f"{rule}[lazy]", lark.pattern(quote + schemas.text_pattern(schema) + quote)
        elif kind in _SCALARS:
            body = lark.json_value(schema)
        elif kind == "array":
            body = self._array(schema)
        elif kind == "object":
            body = self._object(rule, schema)
        else:
            body = self.value(_ANY_VALUE)
        self.lines.append(f"{rule}: {body}")

    def _array(self, schema: Json) -> str:
        item, least, most = (
            self.value(schema.get("items")),
            *map(schema.get, ("minItems", "maxItems")),
        )
        if most == 0:
            return '"[]"'
        least = least if isinstance(least, int) else 0
        more = f"{{{max(0, least - 1)},{most - 1 if isinstance(most, int) else ''}}}"
        items = f'({item} ("," {item}){more})' if more != "{0,0}" else item
        return f'"[" {items}{"" if least else "?"} "]"'

    def _object(self, rule: str, schema: Json) -> str:
        listed, required = schemas.properties(schema), schemas.required_names(schema)
        # Built from the last key back: `first` may open the object, and `rest` follows a key.
        first, rest = '""', '""'
        if schemas.takes_unlisted(schema):
            other = self.value(schema.get("additionalProperties"))
            pair = f"{lark.pattern(_ANY_KEY + ':')} {other}"
            first, rest = f'({pair} ("," {pair})*)?', f'("," {pair})*'
        for number, key in enumerate(sorted(listed, key=str.lower, reverse=True)):
            label = _checked(key, "<:,{}[]") + ":"
            pair, is_required = f"{lark.literal(label)} {self.value(listed[key])}", key in required
            self.lines += [
                f"{rule}_first{number}: {pair} {rest}" + ("" if is_required else f" | {first}"),
                f'{rule}_rest{number}: ("," {pair}){"" if is_required else "?"} {rest}',
            ]
            first, rest = f"{rule}_first{number}", f"{rule}_rest{number}"
        return f'"{{" {first} "}}"'
