"""SillyTavern's macros, and the {{#if}} blocks of its story strings."""

import random
import re
from collections.abc import Mapping
from datetime import datetime

_MACRO = re.compile(r"\{\{([^{}]*)\}\}|<(BOT|USER|CHAR)>", re.IGNORECASE)
_BLOCK = re.compile(r"\{\{(?:#if\s+(\w+)|(else)|/if)\s*\}\}")
_CALL = re.compile(r"(random|pick|roll)(?:::|[: ])(.*)", re.IGNORECASE | re.DOTALL)
_DICE = re.compile(r"(?:(\d{0,2})d)?([1-9]\d{0,8})([+-]\d{1,9})?", re.IGNORECASE)
_ALIASES = {"bot": "char", "lorebefore": "wibefore", "loreafter": "wiafter"}
# Card text may name the others, and they it, so each is expanded once and no deeper.
_NAMES = ("char", "user")


def expand(text: str, values: Mapping[str, str]) -> str:
    """`values` has lower-case keys. What they hold is never expanded, and unknown macros stay."""
    # Names go first, as they may stand inside a list to pick from.
    named = _MACRO.sub(
        lambda found: _shielded_name(found, values), _without_false_blocks(text, values)
    )
    parts, at = [""], 0
    for found in _MACRO.finditer(named):
        parts[-1] += named[at : found.start()]
        at = found.end()
        if _name(found) == "trim":
            parts.append("")
        else:
            parts[-1] += _value(found, values, text)
    parts[-1] += named[at:]
    for index in range(len(parts) - 1):
        parts[index], parts[index + 1] = parts[index].rstrip("\n"), parts[index + 1].lstrip("\n")
    return "".join(parts)


def _name(found: re.Match[str]) -> str:
    name = (found[2] or found[1]).strip().lower()
    return _ALIASES.get(name, name)


def _shielded_name(found: re.Match[str], values: Mapping[str, str]) -> str:
    value = values.get(_name(found)) if _name(found) in _NAMES else None
    return found[0] if value is None or re.search(r"[{}<]", value) else value


def _value(found: re.Match[str], values: Mapping[str, str], text: str) -> str:
    name = _name(found)
    if name in values:
        return values[name]
    if name.startswith("//"):
        return ""
    if call := _CALL.fullmatch(found[1] or ""):
        return _call(call[1].lower(), call[2], f"{found.start()} {len(text)} {call[2]}") or ""
    now = datetime.now()
    return {
        "newline": "\n",
        "noop": "",
        "time": f"{now:%I:%M %p}".lstrip("0"),
        "date": f"{now:%B} {now.day}, {now.year}",
        "weekday": f"{now:%A}",
    }.get(name, found[0])


def _call(function: str, argument: str, place: str) -> str | None:
    if function == "roll":
        dice = _DICE.fullmatch(argument.strip())
        if not dice:
            return None
        rolls = (random.randint(1, int(dice[2])) for _ in range(int(dice[1] or 1)))
        return str(sum(rolls) + int(dice[3] or 0))
    options = argument.split("::") if "::" in argument else re.split(r"(?<!\\),", argument)
    # A pick is the same every turn, so it never breaks the cached prompt.
    chance = random.Random(place) if function == "pick" else random.Random()
    return chance.choice(options).strip().replace("\\,", ",")


def _without_false_blocks(text: str, values: Mapping[str, str]) -> str:
    kept, at = [], 0
    # For each open block: whether the text around it is shown, and whether its own is.
    blocks = [(True, True)]
    for tag in _BLOCK.finditer(text):
        around, shown = blocks[-1]
        kept += [text[at : tag.start()]] if shown else []
        at = tag.end()
        if tag[1]:
            name = _ALIASES.get(tag[1].lower(), tag[1].lower())
            blocks.append((shown, shown and bool(values.get(name))))
        elif len(blocks) > 1:
            blocks[-1:] = [(around, around and not shown)] if tag[2] else []
    return "".join(kept) + (text[at:] if blocks[-1][1] else "")
