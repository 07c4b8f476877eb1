"""The macros that need nothing but their arguments, chance and the clock."""

import random
import re
from datetime import UTC, datetime, timedelta

_DICE = re.compile(r"(?:([1-9]\d{0,2})?d)?([1-9]\d{0,8})([+-]\d{1,9})?", re.IGNORECASE | re.ASCII)
_ZONE = re.compile(r"UTC([+-]\d{1,2})", re.ASCII)
_COUNT = re.compile(r"[0-9]{1,4}")
# In the notation of moment.js, which {{datetimeformat}} takes.
_CLOCKS = {
    "time": "h:mm A",
    "date": "MMMM D, YYYY",
    "weekday": "dddd",
    "isotime": "HH:mm",
    "isodate": "YYYY-MM-DD",
}
_DATE_PART = re.compile(r"\[([^\[\]]*)\]|YYYY|YY|M{1,4}|DD?|dddd?|HH?|hh?|mm?|ss?|[Aa]")
_STRFTIME = {
    **{"YYYY": "%Y", "YY": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "DD": "%d", "dddd": "%A"},
    **{"ddd": "%a", "HH": "%H", "hh": "%I", "mm": "%M", "ss": "%S", "A": "%p"},
}


def call(name: str, arguments: list[str], place: str) -> str | None:
    """None if there is no such macro. `place` tells one use of it from another."""
    match name, arguments:
        case "random" | "pick", _:
            options = _options(arguments)
            # A pick is the same every turn, so it never breaks the cached prompt.
            seed = f"{place} {arguments}".encode(errors="replace") if name == "pick" else None
            return random.Random(seed).choice(options) if options else ""
        case "roll", [formula]:
            return _roll(formula)
        case "space" | "newline", [] | [_] if _COUNT.fullmatch(count := "".join(arguments) or "1"):
            return (" " if name == "space" else "\n") * int(count)
        case "reverse", [text]:
            return text[::-1]
        case ("noop", []) | ("comment" | "banned", _):
            return ""
        case "time", [zone] if found := _ZONE.fullmatch(zone):
            return _dated(_CLOCKS[name], datetime.now(UTC) + timedelta(hours=int(found[1])))
        case "datetimeformat", [notation]:
            return _dated(notation, datetime.now())
        case _, [] if name in _CLOCKS:
            return _dated(_CLOCKS[name], datetime.now())
    return None


def _options(arguments: list[str]) -> list[str]:
    if len(arguments) != 1:
        return arguments
    (text,) = arguments
    options = text.split("::") if "::" in text else re.split(r"(?<!\\),", text)
    return [option.strip().replace("\\,", ",") for option in options]


def _roll(formula: str) -> str:
    if not (dice := _DICE.fullmatch(formula)):
        return ""
    rolls = (random.randint(1, int(dice[2])) for _ in range(int(dice[1] or 1)))
    return str(sum(rolls) + int(dice[3] or 0))


def _dated(notation: str, moment: datetime) -> str:
    def part(found: re.Match[str]) -> str:
        if found[1] is not None:
            return found[1]
        if found[0] in _STRFTIME:
            return moment.strftime(_STRFTIME[found[0]])
        if found[0] == "a":
            return moment.strftime("%p").lower()
        return str(int(moment.strftime(_STRFTIME[found[0] * 2])))

    return _DATE_PART.sub(part, notation)
