"""Values that stand in for those in a model's file, written KEY=TYPE:VALUE as for llama-server."""

import re
from collections.abc import Iterable

Value = int | float | bool | str

# In a key, it stands for the name of the model's architecture.
ARCHITECTURE = "{architecture}"
_RULE = re.compile(r"([^=]+)=(int|float|bool|str):(.*)", re.DOTALL)
# llama.cpp's limit, for a key and for a text.
_MOST_BYTES = 127


def _read(rule: str) -> tuple[str, Value]:
    if not (found := _RULE.fullmatch(rule)):
        raise ValueError(f"write {rule!r} as KEY=TYPE:VALUE, with int, float, bool or str")
    key, kind, text = found.groups()
    if max(len(key.encode()), len(text.encode())) > _MOST_BYTES:
        raise ValueError(f"a key or a value has at most {_MOST_BYTES} bytes")
    if kind == "bool" and text.lower() in ("true", "false"):
        return key, text.lower() == "true"
    if kind == "int" and re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return key, int(text)
    if kind == "float" and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return key, float(text)
    if kind == "str":
        return key, text
    raise ValueError(f"{text!r} is no {kind}")


def checked(rule: str) -> str:
    _read(rule)
    return rule


def by_key(rules: Iterable[str], architecture: str = ARCHITECTURE) -> dict[str, Value]:
    return {key.replace(ARCHITECTURE, architecture): value for key, value in map(_read, rules)}
