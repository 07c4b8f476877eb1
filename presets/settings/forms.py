"""Converts the forms in which a setting arrives. Each function raises ValueError on a bad one."""

import json
import re
from typing import Any

from pydantic import TypeAdapter

from tapster.native.request import NO_ADAPTER, Piece

Json = dict[str, Any]

_INTEGER, _NUMBER, _SWITCH = TypeAdapter(int), TypeAdapter(float), TypeAdapter(bool)
_SEEDS = 2**32 - 1
_LAST_ID = 2**31 - 1
_SCALED = re.compile(r"(.+):\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))", re.DOTALL)


def number(value: Any) -> float:
    return _NUMBER.validate_python(_not_a_switch(value))


def integer(value: Any) -> int:
    return _INTEGER.validate_python(_not_a_switch(value))


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def switch(value: Any) -> bool:
    return _SWITCH.validate_python(value)


def opposite(value: Any) -> bool:
    return not switch(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("must be text")
    return value


def listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("must be a list")
    return value


def table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("must be an object")
    return value


def limit(value: Any) -> int | None:
    """-1 is no limit, and llama.cpp's -2, until the context is full, comes to the same."""
    return None if integer(value) in (-1, -2) else integer(value)


def size(value: Any) -> int | None:
    return limit(value) or None


def top_k(value: Any) -> int:
    return 0 if integer(value) == -1 else integer(value)


def off_below_zero(value: Any) -> float:
    return max(number(value), 0)


def distance(value: Any) -> float:
    """SillyTavern sends a negative range when its two sliders have crossed."""
    return abs(number(value))


def reasoning(value: Any) -> Json:
    """A switch, OpenAI's and OpenRouter's `reasoning` object, or Anthropic's `thinking`."""
    if not isinstance(value, dict):
        return {"reasoning": switch(value)}
    given = {name: item for name, item in value.items() if item is not None}
    values: Json = {}
    if "effort" in given:
        values["reasoning_effort"] = text(given["effort"]).strip().lower()
    for name in given.keys() & {"max_tokens", "budget_tokens"}:
        values |= {"reasoning": True, "thinking_budget": limit(given[name])}
    if "enabled" in given:
        values["reasoning"] = switch(given["enabled"])
    if given.get("type") in ("enabled", "adaptive", "disabled"):
        values["reasoning"] = given["type"] != "disabled"
    return values


def absent_below_zero(value: Any) -> float | None:
    return None if number(value) < 0 else number(value)


def seed(value: Any) -> int | None:
    # llama.cpp writes "random" as -1 or as the same bits unsigned; OpenAI's seeds have 64 bits.
    return None if integer(value) in (-1, _SEEDS) else integer(value) % _SEEDS


def phrases(value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else listed(value)
    return [item for item in items if item is not None and text(item)]


def phrase_list(value: Any) -> list[str]:
    """A list; or text that holds one, as JSON with or without its brackets, or between commas."""
    if not isinstance(value, str):
        return phrases(value)
    try:
        return phrases(json.loads(value if value.lstrip().startswith("[") else f"[{value}]"))
    except (ValueError, RecursionError):
        return phrases(value.split(","))


def at_least_one(value: Any) -> float:
    return max(number(value), 1)


def token_ids(value: Any) -> list[int]:
    items = value.split(",") if isinstance(value, str) else listed(value)
    return [integer(item) for item in items if str(item).strip()]


def biases(value: Any) -> list[tuple[Piece, float | None]]:
    """{"id or text": bias}, or [[id or text, bias]]. A bias of false bans."""
    if isinstance(value, dict):
        value = [
            [int(key) if key.removeprefix("-").isdecimal() else key, value[key]] for key in value
        ]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in listed(value)):
        raise ValueError("must be an object, or a list of [token, bias] pairs")
    return [(_biased(key), None if bias is False else number(bias)) for key, bias in value]


def _biased(value: Any) -> Piece:
    """An id that no model has is passed over like any other that this model lacks."""
    if isinstance(value, str):
        return value
    return integer(value) if 0 <= integer(value) <= _LAST_ID else _LAST_ID


def scaled(value: str) -> tuple[str, float]:
    """NAME, or NAME:SCALE."""
    found = _SCALED.fullmatch(value.strip())
    return (found[1].strip(), float(found[2])) if found else (value.strip(), 1)


def adapters(value: Any) -> list[tuple[str | int, float]]:
    """A name with or without its scale, a table of them, or a list of names and such tables."""
    items = value if isinstance(value, list | tuple) else [value]
    return [choice for item in items for choice in _adapters(item)]


def _adapters(item: Any) -> list[tuple[str | int, float]]:
    match item:
        case str():
            pairs = map(scaled, filter(str.strip, item.split(",")))
            return [(NO_ADAPTER if name.lower() == NO_ADAPTER else name, s) for name, s in pairs]
        case {"name": name}:
            return [(text(name).strip(), number(item.get("scale", 1)))]
        # llama-server's form.
        case {"id": id_}:
            return [(integer(id_), number(item.get("scale", 1)))]
        case {"path": _}:
            raise ValueError("names an adapter that the model was started with, and never a path")
        case dict():
            return [(name.strip(), number(scale)) for name, scale in item.items()]
        case [str(name), scale]:
            return [(name, number(scale))]
    raise ValueError('must name adapters, as "pirate" or ["pirate:0.5"] does')


def _piece(value: Any) -> Piece:
    if isinstance(value, str):
        return value
    if integer(value) < 0:
        raise ValueError("a token id cannot be negative")
    if integer(value) > _LAST_ID:
        raise ValueError("a token id must be below 2147483648")
    return integer(value)


def prompts(value: Any) -> list[list[Piece]]:
    """Text or a list with token ids in it is one prompt. Any other list holds several."""
    if isinstance(value, str | dict):
        return [_one_prompt(value)]
    if not isinstance(value, list):
        raise ValueError("must be text or a list of token ids")
    if not value or any(isinstance(item, int) for item in value):
        return [list(map(_piece, value))]
    return list(map(_one_prompt, value))


def _one_prompt(value: Any) -> list[Piece]:
    match value:
        case str():
            return [value]
        case list():
            return list(map(_piece, value))
        # llama-server's form for a prompt that may come with pictures.
        case {"prompt_string": str(prompt)} if not value.get("multimodal_data"):
            return [prompt]
    raise ValueError("must hold texts, or lists of token ids")
