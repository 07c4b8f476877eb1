"""Lorebooks, as SillyTavern's world-info files and as the books inside cards."""

from enum import IntEnum
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tapster.native.chat import Role
from tapster.presets.files.lenient import Lenient, Prose, folded, picked
from tapster.presets.settings.forms import Json


class Position(IntEnum):
    BEFORE_CHARACTER = 0
    AFTER_CHARACTER = 1
    BEFORE_NOTE = 2
    AFTER_NOTE = 3
    AT_DEPTH = 4
    BEFORE_EXAMPLES = 5
    AFTER_EXAMPLES = 6
    OUTLET = 7


class Logic(IntEnum):
    ANY = 0
    NOT_ALL = 1
    NONE = 2
    ALL = 3


def _as_keys(value: Any) -> Any:
    if isinstance(value, str):
        value = [value] if value.startswith("/") else value.split(",")
    if not isinstance(value, list):
        return value
    return [key for item in value if item is not None and (key := str(item).strip())]


def _as_role(value: Any) -> Any:
    name = str(value).strip().lower().removesuffix(".0")
    return {"0": "system", "1": "user", "2": "assistant"}.get(name, name)


def _as_position(value: Any) -> Any:
    return {"before_char": 0, "after_char": 1}.get(str(value).lower(), value)


Keys = Annotated[tuple[str, ...], BeforeValidator(_as_keys)]
Count = Annotated[int, Field(ge=0)]
LooseRole = Annotated[Role, BeforeValidator(_as_role)]


class LoreEntry(Lenient):
    content: Prose = ""
    comment: Prose = ""
    keys: Keys = ()
    secondary_keys: Keys = ()
    enabled: bool = True
    disable: bool = False
    constant: bool = False
    selective: bool = False
    selective_logic: Logic = Logic.ANY
    order: float = 100
    position: Annotated[Position, BeforeValidator(_as_position)] = Position.BEFORE_CHARACTER
    depth: Count = 4
    role: LooseRole = "system"
    probability: float = 100
    use_probability: bool = True
    scan_depth: Count | None = None
    case_sensitive: bool = False
    match_whole_words: bool = True
    exclude_recursion: bool = False
    prevent_recursion: bool = False
    delay_until_recursion: bool = False
    ignore_budget: bool = False
    group: str = ""
    delay: Count = 0
    sticky: Count = 0
    cooldown: Count = 0
    vectorized: bool = False


_ENTRY_NAMES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(LoreEntry.model_fields, ()),
    "comment": ("name",),
    "keys": ("key",),
    "secondary_keys": ("keysecondary",),
    "order": ("insertionorder",),
}


def _entry(raw: Json, book: Json) -> LoreEntry:
    fields = {"scandepth": book.get("scandepth", "")} | folded(raw)
    values = picked(fields | folded(fields.get("extensions")), _ENTRY_NAMES)
    # Lines such as "@@activate" at the top are instructions, and no part of the text.
    lines, decorators = str(values.get("content", "")).splitlines(), []
    while lines and lines[0].startswith("@@"):
        decorators.append(lines.pop(0).strip())
    if "@@activate" in decorators:
        values["constant"] = True
    elif "@@dont_activate" in decorators:
        values["disable"] = True
    return LoreEntry.model_validate(values | {"content": "\n".join(lines)})


def is_lorebook(document: Json) -> bool:
    top = folded(document)
    return "entries" in top or str(top.get("spec")).lower() == "lorebook_v3"


def read_lorebook(document: Any) -> tuple[LoreEntry, ...]:
    book = folded(document)
    book = folded(book.get("data")) if "entries" not in book else book
    entries = book.get("entries")
    if isinstance(entries, dict):
        # By their numbers, as JavaScript lists them, whatever order the file has.
        entries = [entries[uid] for uid in sorted(entries, key=lambda uid: (len(uid), uid))]
    if not isinstance(entries, list):
        raise ValueError("it has no list of entries")
    read = (_entry(raw, book) for raw in entries if isinstance(raw, dict))
    return tuple(entry for entry in read if entry.content and entry.enabled and not entry.disable)
