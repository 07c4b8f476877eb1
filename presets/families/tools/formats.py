"""The call formats, as formats.toml describes them."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from tapster.native.frozen import Frozen


class CallFormat(Frozen):
    name: str
    text_start: str = ""
    opening: tuple[str, ...] = ()
    trigger: str = ""
    later: tuple[str, ...] = ()
    next: tuple[str, ...] = ()
    end: tuple[str, ...] = ()
    # Whether the template wants a call's arguments as JSON text, and not as an object.
    arguments_as_text: bool = False

    @property
    def first(self) -> tuple[str, ...]:
        return self.opening or self.later

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.text_start, *self.opening, *self.later, *self.next, *self.end)


def escaped(text: str) -> str:
    """For Python's regexes and Rust's alike, which reads \\< as a word's edge."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", "\\n")


def heads_pattern(heads: Iterable[str], name_pattern: str) -> str:
    holes = {"NAME": name_pattern, "ID": "[A-Za-z0-9]{9}"}
    return "|".join(
        "".join(
            holes.get(part) or escaped(part) for part in re.split(r"(NAME|(?<![A-Z_])ID)", head)
        )
        for head in heads
    )


_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
FORMATS = {name: CallFormat(name=name, **table) for name, table in _TABLES.items()}
GENERIC = FORMATS["generic"]
