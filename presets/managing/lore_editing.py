"""Reads and saves a lorebook's entries as a form shows them, and tries them on a text.

A book is named by its stem, or by "card:" and a character's id for the one inside that card.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from tapster.native.errors import RequestError
from tapster.presets.building.lore import Verdict, try_entries
from tapster.presets.files import roster
from tapster.presets.files.draft import Draft
from tapster.presets.files.lenient import folded
from tapster.presets.files.library import Library
from tapster.presets.files.lore_writing import write_field, written_entry
from tapster.presets.files.lorebooks import (
    ROLES,
    LoreEntry,
    all_entries,
    entry_list,
    is_card_entry,
    raw_entries,
    read_entry,
)
from tapster.presets.files.names import file_stem
from tapster.presets.files.typed import typed_number
from tapster.presets.files.writing import as_json, changing, write_files
from tapster.presets.managing.stored import path_of
from tapster.presets.managing.versions import changed_fields, version_of
from tapster.presets.settings.forms import Json

IN_CARD = "card:"
_COMMAS = ",\uff0c\u3001\u060c"
_KEY = re.compile(
    rf'\s*(?:"((?:[^"]|"")*+)"|(/.{{1,1000}}?/[gimsuy]*|[^{_COMMAS}]+?))\s*(?:[{_COMMAS}]|\Z)'
)


@dataclass(frozen=True)
class Field:
    label: str
    kind: Literal["text", "area", "keys", "number", "switch", "choice"]
    is_advanced: bool = True
    choices: dict[str, str] = field(default_factory=dict)


def _numbered(*labels: str) -> dict[str, str]:
    return {str(number): label for number, label in enumerate(labels)}


_POSITIONS = _numbered(
    *("Before the character", "After the character", "Before the note", "After the note"),
    *("At a depth in the chat", "Before the examples", "After the examples", "In an outlet"),
)
FIELDS = {
    "comment": Field("Title", "text", is_advanced=False),
    "keys": Field("Keys", "keys", is_advanced=False),
    "content": Field("Text", "area", is_advanced=False),
    "enabled": Field("On", "switch", is_advanced=False),
    "constant": Field("Always in the prompt", "switch", is_advanced=False),
    "secondary_keys": Field("Second keys", "keys"),
    "selective_logic": Field(
        "Of the second keys, the text has",
        "choice",
        choices=_numbered("any", "not all", "none", "all"),
    ),
    "position": Field("Position", "choice", choices=_POSITIONS),
    "depth": Field("Depth", "number"),
    "role": Field("Role at a depth", "choice", choices={role: role.title() for role in ROLES}),
    "outlet_name": Field("Outlet", "text"),
    "order": Field("Order", "number"),
    "probability": Field("Chance in percent", "number"),
    "scan_depth": Field("Messages to scan", "number"),
    "case_sensitive": Field("Match letter case", "switch"),
    "match_whole_words": Field("Match whole words", "switch"),
    "group": Field("Groups", "text"),
    "group_weight": Field("Weight in its group", "number"),
    "group_override": Field("Wins its group by order", "switch"),
    "use_group_scoring": Field("Needs the most keys in its group", "switch"),
    "sticky": Field("Stays for messages", "number"),
    "cooldown": Field("Rests for messages", "number"),
    "delay": Field("Not before message", "number"),
    "exclude_recursion": Field("Other entries cannot call it up", "switch"),
    "prevent_recursion": Field("It calls up no other entries", "switch"),
    "ignore_budget": Field("Ignores the lore budget", "switch"),
}
_LABELS = {name: spec.label for name, spec in FIELDS.items()}
# Each of these counts only while its switch is on, so editing it turns that on.
_SWITCHED_BY = {"secondary_keys": "selective", "probability": "use_probability"}


@dataclass(frozen=True)
class EntryForm:
    # Empty for an entry that is not stored yet.
    uid: str
    values: dict[str, str]
    version: str = ""


def _quoted(key: str) -> str:
    return '"' + key.replace('"', '""') + '"'


def _typed_keys(text: str) -> list[str]:
    """At commas of any script, except for those between quotes or inside a /regex/."""
    keys = (plain or quoted.replace('""', '"') for quoted, plain in _KEY.findall(text))
    return list(filter(None, map(str.strip, keys)))


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else ""
    if isinstance(value, tuple):
        return ", ".join(key if _typed_keys(key) == [key] else _quoted(key) for key in value)
    return "" if value is None else value if isinstance(value, str) else f"{value:.12g}"


def _form_of(entry: LoreEntry) -> EntryForm:
    values = {name: _shown(getattr(entry, name)) for name in FIELDS}
    values |= {} if entry.selective else {"secondary_keys": ""}
    values |= {} if entry.use_probability else {"probability": "100"}
    return EntryForm(entry.uid, values, version_of(values))


def _typed(name: str, text: str) -> Any:
    spec = FIELDS[name]
    if spec.kind == "switch":
        return bool(text)
    if spec.kind == "choice" and text not in spec.choices:
        raise RequestError(f"{spec.label}: {text[:40]!r} is not one of the choices.")
    if spec.kind == "keys":
        return _typed_keys(text)
    if spec.kind != "number":
        return text
    if not text.strip():
        return LoreEntry.model_fields[name].default
    is_share = name == "probability"
    number = typed_number(text.strip(" %"), spec.label, is_whole=not is_share)
    most = 100 if is_share else 10**6
    if name != "order" and not 0 <= number <= most:
        raise RequestError(f"{spec.label} must be from 0 to {most:,}.")
    return number


@contextmanager
def _opened(library: Library, book: str, failure: str, *, saves: bool) -> Iterator[Json]:
    with changing(library, failure):
        if book.startswith(IN_CARD):
            draft = Draft(library, roster.require(library, book.removeprefix(IN_CARD)))
            yield _book_in(draft.card)
            if saves:
                draft.save()
        else:
            document = json.loads(path_of(library, "lorebooks", book).read_bytes())
            yield document
            if saves:
                write_files(library.folder, {f"lorebooks/{book}.json": as_json(document)})


def _book_in(card: Json) -> Json:
    data = folded(card).get("data")
    tables = [data, card] if isinstance(data, dict) else [card]
    for table in tables:
        if entry_list(book := folded(table).get("characterbook", {})) is not None:
            return dict(book)
    tables[0]["character_book"] = {"extensions": {}, "entries": []}
    return dict(tables[0]["character_book"])


def create_book(library: Library, name: str) -> str:
    with changing(library, "The lorebook was not made"):
        if not name.strip() or (stem := file_stem(name)) in library.lorebooks.paths():
            raise ValueError("it needs a name that no other has")
        write_files(library.folder, {f"lorebooks/{stem}.json": as_json({"entries": {}})})
        return stem


def blank_entry() -> EntryForm:
    return _form_of(LoreEntry())


def _addressed(document: Json) -> dict[str, Json]:
    """In a list, places shift when an entry goes, so there an entry is known by an id it holds."""
    entries = raw_entries(document)
    if isinstance(entry_list(document), dict):
        return entries
    ids = [str(raw.get("id")) for raw in entries.values()]
    if len(set(ids)) < len(ids) or not all(map(str.isalnum, ids)) or "None" in ids:
        # A save stores these, so they hold from then on.
        for place, raw in entries.items():
            raw["id"] = int(place)
    return {str(raw["id"]): raw for raw in entries.values()}


def read_entries(library: Library, book: str) -> list[EntryForm]:
    with _opened(library, book, "The lorebook cannot be shown", saves=False) as document:
        return [_form_of(read_entry(uid, raw)) for uid, raw in _addressed(document).items()]


def save_entry(library: Library, book: str, form: EntryForm) -> str:
    """Returns the entry's uid. Raises `Stale`."""
    with _opened(library, book, "The entry was not saved", saves=True) as document:
        entries = _addressed(document)
        if form.uid and form.uid not in entries:
            raise ValueError("it has been deleted. Save its text as a new entry")
        if not form.values.get("content", "unchanged").strip():
            raise ValueError("it needs a text. To be rid of an entry, delete it")
        uid = form.uid or _add_entry(document, entries)
        raw = entries[uid]
        version = form.version if form.uid else ""
        stored = _form_of(read_entry(uid, raw)).values
        changed = changed_fields(version, stored, form.values, _LABELS)
        values = {name: _typed(name, form.values[name]) for name in changed}
        values |= {_SWITCHED_BY[name]: True for name in changed if name in _SWITCHED_BY}
        in_card = is_card_entry(raw)
        if not (in_card or "key" in raw):
            # The spelling of its keys tells an entry's kind, so another program's must go.
            values.setdefault("keys", read_entry(uid, raw).keys)
        entry = LoreEntry.model_validate(values)
        for name in values:
            write_field(raw, entry, name, in_card=in_card)
        return uid


def _add_entry(document: Json, entries: dict[str, Json]) -> str:
    number = 1 + max((int(uid) for uid in entries if uid.isdecimal()), default=-1)
    held = entry_list(document)
    raw = written_entry(LoreEntry(), number, in_card=isinstance(held, list))
    if isinstance(held, list):
        held.append(raw)
    elif held is not None:
        held[str(number)] = raw
    entries[str(number)] = raw
    return str(number)


def delete_entry(library: Library, book: str, uid: str, version: str) -> None:
    with _opened(library, book, "The entry was not deleted", saves=True) as document:
        raw, held = _addressed(document).get(uid), entry_list(document)
        if raw is None:
            return
        if version and version != _form_of(read_entry(uid, raw)).version:
            raise ValueError("it was changed elsewhere after you opened this. Look at it again")
        if isinstance(held, list):
            held[:] = [other for other in held if other is not raw]
        elif held:
            del held[uid]


def try_text(
    library: Library, book: str, text: str, char: str = "", user: str = ""
) -> list[Verdict]:
    """Which entries a chat of this one message would call up, and why. Those come first."""
    with _opened(library, book, "The lorebook cannot be tried", saves=False) as document:
        pairs = zip(_addressed(document), all_entries(document), strict=True)
        entries = [entry.model_copy(update={"uid": uid}) for uid, entry in pairs]
    return try_entries(entries, text, {"char": char or "Character", "user": user or "User"})
