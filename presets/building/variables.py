"""SillyTavern's variables. Their values are text, and a number where they read as one."""

import math
import operator
import re
from collections.abc import Callable, MutableMapping

Variables = MutableMapping[str, str]
# A global variable is kept beside the chat's own, under this sign.
GLOBAL = "$"
OPERATOR = re.compile(r"\s*(\+\+|--|\?\?=?|\|\|=?|[-+=!<>]=|[<>=]|\Z)")
_FUNCTION = re.compile(r"(set|add|inc|dec|get|has|delete|flush)(global)?var|(global)?varexists")
_AS_OPERATOR = {"set": "=", "add": "+=", "inc": "++", "dec": "--", "get": "", "flush": "delete"}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.ASCII | re.IGNORECASE)


def is_true(text: str) -> bool:
    return text.strip().lower() not in ("", "0", "off", "false")


def as_operator(function: str) -> tuple[str, str] | None:
    """The operator that a macro such as setvar stands for, and the sign of its variables."""
    if not (found := _FUNCTION.fullmatch(function)):
        return None
    verb = found[1] or "has"
    return _AS_OPERATOR.get(verb, verb), GLOBAL if found[2] or found[3] else ""


def _number(text: str) -> float:
    if not text.strip():
        return 0
    return float(text) if len(text) < 100 and _NUMBER.fullmatch(text) else math.nan


def _written(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 1e21 else str(number)


def _sum(held: str, more: str) -> str:
    total = float(_number(held) + _number(more))
    return held + more if math.isnan(total) else _written(total)


def operate(variables: Variables, name: str, sign: str, operand: Callable[[], str]) -> str:
    """What {{.name SIGN operand}} leaves in the text."""
    held = variables.get(name, "")
    if held.strip() and math.isfinite(number := _number(held)):
        held = _written(number)
    match sign:
        case "=":
            variables[name] = operand()
        case "+=":
            variables[name] = _sum(held, operand())
        case "-=":
            if not math.isnan(less := _number(operand())):
                variables[name] = _sum(held, _written(float(-less)))
        case "delete":
            variables.pop(name, None)
        case "++" | "--":
            variables[name] = _sum(held, "1" if sign == "++" else "-1")
            return variables[name]
        case "||" | "??" | "||=" | "??=":
            if not (is_true(held) if sign[0] == "|" else name in variables):
                held = operand()
                variables.update({name: held} if sign.endswith("=") else {})
            return held
        case "has":
            return str(name in variables).lower()
        case "==" | "!=":
            return str((held == operand()) == (sign == "==")).lower()
        case "":
            return held
        case _:
            return str(_COMPARISONS[sign](_number(held), _number(operand()))).lower()
    return ""
