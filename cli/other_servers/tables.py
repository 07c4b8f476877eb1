"""Other servers' flags, as the files beside this one describe them."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Effect = Literal["translated", "defaults", "no_effect", "refused"]


@dataclass(frozen=True)
class OtherFlag:
    names: tuple[str, ...]
    effect: Effect
    # How many values follow it, as the files spell that.
    takes: str
    # A conversion, a flag of Tapster's or a request setting.
    target: str = ""
    neutral: tuple[object, ...] = ()

    def is_neutral(self, value: object) -> bool:
        spelled = str(value).strip().lower().removesuffix(".0")
        return spelled in (str(neutral).lower() for neutral in self.neutral)


def _read(file: str) -> Iterator[OtherFlag]:
    tables = tomllib.loads(Path(__file__).with_name(file).read_text("utf-8"))

    def flag(spellings: str, effect: Effect, takes: str, target: str = "") -> OtherFlag:
        names = tuple(spellings.split())
        neutral = tuple(value for name in names for value in tables["neutral"].get(name, ()))
        return OtherFlag(names, effect, takes, target, neutral)

    for spellings, (takes, target) in tables["translated"].items():
        yield flag(spellings, "translated", takes, target)
    for spellings, setting in tables["defaults"].items():
        yield flag(spellings, "defaults", "1", setting)
    for effect in ("no_effect", "refused"):
        for takes, names in tables[effect].items():
            yield from (flag(name, effect, takes) for name in names)


OTHER_FLAGS = {
    name: flag
    for file in ("llama-server.toml", "koboldcpp.toml")
    for flag in _read(file)
    for name in flag.names
}
