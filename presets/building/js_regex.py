"""Reads a lore key of the form /pattern/flags, whose syntax is JavaScript's."""

import re
from collections.abc import Iterator

import regex

_KEY = re.compile(r"/(.+)/([gimsuy]*)", re.DOTALL)
_TOKEN = re.compile(
    r"""\\u[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2}
    | \\u[\da-fA-F]{4} | \\x[\da-fA-F]{2}
    | \\[upP]\{[\w=]{1,64}\} | \\k<\w{1,64}> | \\c[A-Za-z] | \\. | \{\d{1,9}(?:,\d{0,9})?\} | .""",
    re.DOTALL | re.VERBOSE | re.ASCII,
)
_GROUP = re.compile(r"\((?!\?(?!:|<?[=!]|<[A-Za-z_]\w*>|[ims-]+:))")
_WORD = "[0-9A-Z_a-z]"
_LINE_END = r"\n\r\u2028\u2029"
# JavaScript's digits and words are ASCII's, with any flag.
_IN_CLASS = {
    "d": "0-9",
    "D": r"\x00-/:-\U0010ffff",
    "w": _WORD[1:-1],
    "W": r"\x00-/:-@\[-\^`{-\u017e\u0180-\u2129\u212b-\U0010ffff",
    "b": r"\x08",
}
_OUTSIDE = {
    **{"d": "[0-9]", "D": "[^0-9]", "w": _WORD, "W": f"[^{_WORD[1:]}"},
    **{"b": r"(?a:\b)", "B": r"(?a:\B)"},
}
# Compiling unrolls counted repeats, and no timeout covers that.
_MOST_REPEATS = 10_000


def compile_key(key: str) -> regex.Pattern[str] | None:
    """None if it is plain text. Raises ValueError if it only looks like a pattern."""
    written = _KEY.fullmatch(key)
    if not written or re.search(r"(?<!\\)/", written[1]):
        return None
    source, flags = written.groups()
    repeats = 1
    for count in re.findall(r"\{(\d{1,9})", source):
        repeats = min(repeats * max(1, int(count)), _MOST_REPEATS + 1)
    if repeats > _MOST_REPEATS:
        raise ValueError("it repeats too often")
    pattern = "".join(_translated(source, flags))
    try:
        return regex.compile(
            rf"\A(?:{pattern})" if "y" in flags else pattern,
            regex.IGNORECASE if "i" in flags else 0,
        )
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from error


def _translated(source: str, flags: str) -> Iterator[str]:
    special = {
        ".": r"[\s\S]" if "s" in flags else f"[^{_LINE_END}]",
        "^": f"(?<![^{_LINE_END}])" if "m" in flags else r"\A",
        "$": f"(?![^{_LINE_END}])" if "m" in flags else r"\Z",
        # Alone it is text, and here it could start a fuzzy match.
        "{": r"\{",
    }
    at, in_class, was_repeat = 0, False, False
    while found := _TOKEN.match(source, at):
        token, at = found[0], found.end()
        is_repeat = not in_class and (token in "*+?" or (token[0] == "{" and len(token) > 1))
        if was_repeat and is_repeat and token != "?":
            raise ValueError("it repeats a repeat")
        was_repeat = is_repeat
        if token[0] == "\\":
            yield _escape(token, in_class=in_class, is_unicode="u" in flags)
        elif in_class:
            in_class = token != "]"
            yield r"\[" if token == "[" else token
        elif token == "[" and source.startswith(("]", "^]"), at):
            yield "(?!)" if source[at] == "]" else r"[\s\S]"
            at = source.index("]", at) + 1
        elif token == "(" and not _GROUP.match(source, found.start()):
            raise ValueError("it has a kind of group that JavaScript lacks")
        else:
            in_class = token == "["
            yield special.get(token, token)


def _escape(token: str, *, in_class: bool, is_unicode: bool) -> str:
    letter, rest = token[1:2], token[2:]
    if not letter:
        raise ValueError("it ends in a backslash")
    if rest.startswith("{"):
        if not is_unicode:
            return letter + (rest if rest[1:-1].isdecimal() else regex.escape(rest))
        return rf"\U{int(rest[1:-1], 16):08x}" if letter == "u" else token
    if letter == "u" and rest:
        units = bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be", "surrogatepass")
        return rf"\U{ord(units):08x}"
    if letter == "c" and rest:
        return rf"\x{ord(rest) % 32:02x}"
    if letter == "k" and rest:
        return f"(?P={rest[1:-1]})"
    if rest or letter in "sSnrtfv0123456789":
        return token
    return (_IN_CLASS if in_class else _OUTSIDE).get(letter) or regex.escape(letter)
