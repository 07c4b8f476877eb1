"""Refuses a field that a route cannot honour, or says once that it has no effect."""

from typing import Any

from tapster.native.errors import RequestError
from tapster.native.warn_once import warn_once
from tapster.presets.settings.forms import Json
from tapster.presets.settings.unsupported import EMPTY, REFUSED, WARNED

TOOLS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions"), EMPTY),
    **dict.fromkeys(("tool_choice", "function_call"), (*EMPTY, "none", "auto")),
}


def refuse(body: Json, fields: dict[str, tuple[Any, ...]], message: str) -> None:
    for name, neutral in fields.items():
        if name in body and body[name] not in neutral:
            raise RequestError(message, name)


def check_unsupported(body: Json) -> None:
    for feature, fields in REFUSED.items():
        refuse(body, fields, f"Tapster does not support {feature}")
    for name, neutral in WARNED.items():
        if name in body and body[name] not in neutral:
            warn_once(f"Requests set {name}, which Tapster does not support. It has no effect.")
