"""Settings as a user types them into a form."""

import math
import re
from collections.abc import Mapping

from tapster.native.errors import RequestError
from tapster.presets.files.file_set import plainly
from tapster.presets.files.schema import read_sampling
from tapster.presets.settings.forms import Json

CHAT_SETTINGS = {
    "temperature": "Temperature",
    "min_p": "Min-p",
    "top_p": "Top-p",
    "top_k": "Top-k",
    "repeat_penalty": "Repetition penalty",
    "dry_multiplier": "DRY multiplier",
    "xtc_probability": "XTC probability",
    "max_tokens": "Reply length",
    "thinking_budget": "Thinking budget",
}
_WHOLE = ("top_k", "max_tokens", "thinking_budget")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")


def typed_number(text: str, label: str, *, is_whole: bool) -> float:
    """In a whole number, 1,000 and 1.000 are a thousand. In any other, a comma is the point."""
    text = text.strip()
    digits = re.sub(r"\D", "", text) if is_whole and _THOUSANDS.fullmatch(text) else text
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (is_whole and not number.is_integer()):
        kind = "a whole number" if is_whole else "a number"
        raise RequestError(f"{label} must be {kind}, and {text[:40]!r} is not.")
    return int(number) if is_whole else number


def read_typed(typed: Mapping[str, object]) -> Json:
    """By the names in `RequestSettings`. An empty one is left out."""
    values: Json = {}
    for name, text in typed.items():
        if text is None or not str(text).strip():
            continue
        label, value = CHAT_SETTINGS.get(name, name), text
        if name in CHAT_SETTINGS:
            value = typed_number(str(text), label, is_whole=name in _WHOLE)
        if name == "max_tokens" and isinstance(value, int) and value < 1 and value != -1:
            raise RequestError(f"{label} must be at least 1. Leave it empty for the usual one.")
        try:
            values |= read_sampling({name: value})
        except ValueError as error:
            problem = plainly(str(error)).removeprefix(f"{name}: ").rstrip(".")
            raise RequestError(f"{label} {problem}.") from error
    return values
