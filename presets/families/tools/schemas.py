"""Questions about the JSON schema of a tool's arguments."""

from typing import Any, Literal

from tapster.presets.settings.forms import Json

_COMBINING = frozenset({"allOf", "anyOf", "oneOf", "$ref", "minProperties"})
_MOST_REFERENCES = 16


def properties(schema: Json) -> Json:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def required_names(schema: Json) -> list[Any]:
    return schema["required"] if isinstance(schema.get("required"), list) else []


def closed(schema: Json) -> Json:
    """A function takes no argument that it does not list, unless its schema says so."""
    listed = schema.get("properties")
    is_simple = schema.keys().isdisjoint(_COMBINING) and isinstance(listed, dict)
    if is_simple and all(name in properties(schema) for name in required_names(schema)):
        return {"additionalProperties": False, **schema}
    return schema


def takes_unlisted(schema: Json) -> bool:
    return closed(schema).get("additionalProperties", True) is not False


def resolved(schema: Any, root: Json) -> Json:
    """Follows references within the tool's schema. Anything else counts as allowing all."""
    for _ in range(_MOST_REFERENCES):
        if not (isinstance(schema, dict) and isinstance(schema.get("$ref"), str)):
            break
        target, schema = schema["$ref"], root
        for key in target.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) and "$ref" not in schema else {}


def choices(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    if schema.get("type") == "null":
        return [None]
    parts = [choices(one) if isinstance(one, dict) else None for one in options(schema)]
    if parts and all(parts):
        return [value for part in parts for value in part or ()]
    return schema["enum"] if isinstance(schema.get("enum"), list) and schema["enum"] else None


def options(schema: Json) -> list[Any]:
    """The schemas of a union, or none."""
    if isinstance(schema.get("type"), list):
        return [schema | {"type": name} for name in schema["type"]]
    listed = schema.get("anyOf") or schema.get("oneOf")
    return listed if isinstance(listed, list) else []


def value_kind(schema: Any, root: Json) -> Literal["text", "json", "either"]:
    """Whether a value is always text, never text, or may be both."""
    schema = resolved(schema, root)
    if (values := choices(schema)) is not None:
        kinds = {"string" if isinstance(value, str) else "other" for value in values}
    else:
        kinds = {str(resolved(one, root).get("type")) for one in options(schema) or [schema]}
    if kinds == {"string"}:
        return "text"
    return "either" if any("string" in kind or kind == "None" for kind in kinds) else "json"


def text_pattern(schema: Json) -> str:
    """Any text of a length that the schema allows."""
    least, most = (
        schema[name] if isinstance(schema.get(name), int) else ""
        for name in ("minLength", "maxLength")
    )
    return f"(?s:.{{{least or 0},{most}}})"
