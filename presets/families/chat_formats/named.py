"""Turns a `chat_format` name into a template."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

_FOLDER = Path(__file__).parent
_LAYOUTS = tomllib.loads((_FOLDER / "layouts.toml").read_text(encoding="utf-8"))
# A layout that knows no tools gets the generic calls.
_LAYOUTS["chatml-function-calling"] = _LAYOUTS["chatml"]
# These mean the template that comes with the model or with its tokenizer.
OWN_TEMPLATE = ("chat_template.default", "hf-autotokenizer", "hf-tokenizer-config")
NAMES = (*_LAYOUTS, *OWN_TEMPLATE)


@dataclass(frozen=True)
class ChatFormat:
    source: str
    stops: tuple[str, ...]


def chat_format(name: str | None) -> ChatFormat | None:
    if name is None or name in OWN_TEMPLATE:
        return None
    layout = _LAYOUTS[name]
    if "template" in layout:
        source = "".join(map(_read, layout["template"]))
    else:
        source = f"{{% set form = {json.dumps(layout)} %}}\n{_read('turns.jinja')}"
    return ChatFormat(source, tuple(layout["stop"]))


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")
