"""Reads the fields that constrain a reply, under every server's names for them."""

import json
from collections.abc import Callable
from typing import Any

from tapster.native.errors import RequestError
from tapster.native.request import Constraint
from tapster.native.warn_once import warn_once
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import required
from tapster.presets.settings.forms import Json

MOST_CHARACTERS = 2**20
# A constraint's kind and source, or None for a value that constrains nothing.
Reading = tuple[str, str] | None


def _grammar(value: Any) -> Reading:
    return ("gbnf", value) if forms.text(value).strip() else None


def _schema(value: Any) -> Reading:
    try:
        schema = json.loads(value) if isinstance(value, str) else value
    except RecursionError as error:
        raise ValueError("is nested too deeply") from error
    return "json", json.dumps({} if schema is True else forms.table(schema))


def _regex(value: Any) -> Reading:
    return "regex", forms.text(value)


def _choice(value: Any) -> Reading:
    return "choice", json.dumps([forms.text(choice) for choice in forms.listed(value)])


def _response_format(value: Any) -> Reading:
    match forms.table(value).get("type", "text"):
        case "text":
            return None
        case "json_object":
            return _schema(value.get("schema") or {"type": "object"})
        case "json_schema":
            wrapper = forms.table(value.get("json_schema") or value)
            if "schema" not in wrapper:
                raise ValueError("json_schema must hold a schema")
            return _schema(wrapper["schema"])
    raise ValueError("type must be text, json_object or json_schema")


def _structured_outputs(value: Any) -> Reading:
    given = {name: item for name, item in forms.table(value).items() if item}
    if given == {"json_object": True}:
        return _schema({"type": "object"})
    if len(given) != 1 or (name := f"guided_{next(iter(given))}") not in _FIELDS:
        raise ValueError("must hold one of json, regex, choice, grammar and json_object")
    return _FIELDS[name](*given.values())


_FIELDS: dict[str, Callable[[Any], Reading]] = {
    **dict.fromkeys(("grammar", "grammar_string", "guided_grammar"), _grammar),
    **dict.fromkeys(("json_schema", "guided_json"), _schema),
    **dict.fromkeys(("regex", "guided_regex"), _regex),
    **dict.fromkeys(("choice", "guided_choice"), _choice),
    "response_format": _response_format,
    "structured_outputs": _structured_outputs,
}


def read_constraint(body: Json) -> Constraint | None:
    # Frontends send an empty grammar or schema with every request.
    readings = {
        required(body, name, form): name for name, form in _FIELDS.items() if body.get(name)
    }
    found = [(reading, name) for reading, name in readings.items() if reading]
    if [name for _, name in found] == ["grammar_string", "json_schema"]:
        # SillyTavern leaves the grammar out for some servers, and sends both to others.
        warn_once("Requests have both grammar_string and json_schema. Only the schema is used.")
        del found[0]
    if not found:
        return None
    (kind, source), name = found[0]
    if len(found) > 1:
        raise RequestError(f"cannot be combined with {found[1][1]}; send one constraint", name)
    if len(source) > MOST_CHARACTERS:
        raise RequestError(f"is over the limit of {MOST_CHARACTERS:,} characters", name)
    return Constraint.model_validate({"kind": kind, "source": source, "field": name})
