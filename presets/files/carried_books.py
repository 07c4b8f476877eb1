"""Lorebooks that travel inside a card, marked so that they can be taken out again."""

import copy
from collections.abc import Iterable, Mapping

from tapster.presets.files.lenient import folded
from tapster.presets.files.lore_writing import written_entry
from tapster.presets.files.lorebooks import LoreEntry, entry_list, raw_entries, read_entry
from tapster.presets.files.names import file_stem
from tapster.presets.settings.forms import Json

_MARK = "tapster_book"


def entries_of(book: Json) -> list[LoreEntry]:
    return [read_entry(uid, raw) for uid, raw in raw_entries(book).items()]


def as_world_info(entries: Iterable[LoreEntry]) -> Json:
    numbered = enumerate(entries)
    return {"entries": {str(n): written_entry(entry, n, in_card=False) for n, entry in numbered}}


def put_in(card: Json, books: Mapping[str, Json]) -> None:
    """By their stems. One under an empty stem becomes the card's own. The card is a V2 or a V3."""
    own = card["data"].get("character_book")
    if entry_list(own) is None:
        own = {"name": card["data"]["name"], "extensions": {}, "entries": []}
    entries = entry_list(own)
    if not isinstance(entries, list):
        entries = [written_entry(e, n, in_card=True) for n, e in enumerate(entries_of(own))]
    ids = (folded(raw).get("id") for raw in entries)
    first = 1 + max([len(entries), *(id for id in ids if isinstance(id, int))])
    carried = ((stem, entry) for stem, book in books.items() for entry in entries_of(book))
    for number, (stem, entry) in enumerate(carried, first):
        entries.append(raw := written_entry(entry, number, in_card=True))
        raw["extensions"] |= {_MARK: stem} if stem else {}
    card["data"]["character_book"] = own | {"entries": entries}


def take_out(card: Json) -> tuple[Json, dict[str, Json]]:
    """The card as it was before `put_in`, and the books as world info."""
    own, books = [], dict[str, list[LoreEntry]]()
    entries = entry_list(folded(card.get("data")).get("characterbook"))
    for raw in entries if isinstance(entries, list) else ():
        if stem := folded(folded(raw).get("extensions")).get(_MARK.replace("_", "")):
            books.setdefault(file_stem(str(stem)), []).append(read_entry("", raw))
        else:
            own.append(raw)
    if not (books and isinstance(book := card["data"].get("character_book"), dict)):
        return card, {}
    card = copy.copy(card) | {"data": card["data"] | {"character_book": book | {"entries": own}}}
    if not own:
        del card["data"]["character_book"]
    return card, {stem: as_world_info(entries) for stem, entries in books.items()}
