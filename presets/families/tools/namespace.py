"""Tools as the TypeScript namespace that functionary's models were trained on."""

import json
from collections.abc import Sequence
from typing import Any

from tapster.native.chat import Tool


def namespace(tools: Sequence[Tool], indent: str) -> str:
    lines = [
        "// Supported function definitions that should be called when necessary.",
        "namespace functions {",
        "",
    ]
    shared = {name: s for tool in tools for name, s in _table(tool.parameters, "$defs").items()}
    lines += [f"  type {name} = {_type(schema, '  ')};" for name, schema in shared.items()]
    for tool in tools:
        lines += [f"{indent}// {tool.description}", f"{indent}type {tool.name} = (_: {{"]
        for name, schema in _table(tool.parameters, "properties").items():
            mark = "" if name in tool.parameters.get("required", ()) else "?"
            about = schema.get("description", "") if isinstance(schema, dict) else ""
            lines += [
                f"{indent * 2}// {about}",
                f"{indent * 2}{name}{mark}: {_type(schema, '    ')},",
            ]
        lines += [f"{indent}}}) => any;", ""]
    return "\n".join([*lines, "} // namespace functions"])


def _table(schema: dict[str, Any], key: str) -> dict[str, Any]:
    return schema[key] if isinstance(schema.get(key), dict) else {}


def _type(schema: Any, indent: str) -> str:
    match schema:
        case {"$ref": str(target)}:
            return target.rpartition("/")[2]
        case {"enum": list(values)}:
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in values)
        case {"type": "array"}:
            return f"Array<{_type(schema.get('items'), indent + '  ')}>"
        case {"type": "object"}:
            fields = _table(schema, "properties").items()
            inner = "".join(f"{indent}  {name}: {_type(s, indent + '  ')},\n" for name, s in fields)
            return f"{{\n{inner}{indent}}}"
        case {"anyOf": list(options)}:
            return " | ".join(_type(option, indent) for option in options)
        case {"type": list(names)}:
            return " | ".join(map(str, names))
        case {"type": str(name)}:
            return name
    return "any"
