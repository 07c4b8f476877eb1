"""Pieces of llguidance's Lark dialect."""

import json
import re
from collections.abc import Iterable
from typing import Any

# Free whitespace lets a model write spaces until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str) -> str:
    escapes = {"/": "\\/", "\n": "\\n", "\\\n": "\\n"}
    return (
        "/" + re.sub(r"(?s)\\.?|[/\n]", lambda found: escapes.get(found[0], found[0]), regex) + "/"
    )


def escaped(text: str) -> str:
    """For Python's regexes and Rust's alike, which reads \\< as a word's edge."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", "\\n")


def any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(escaped, texts))})"


def json_value(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"
