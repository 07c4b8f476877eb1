"""The lorebook editor, for a book of its own or the one inside a card."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tapster.presets.files import roster
from tapster.presets.files.names import folded_name, referenced_stem
from tapster.presets.files.roster import Profile
from tapster.presets.managing import lore_editing
from tapster.presets.managing.lore_editing import FIELDS, EntryForm
from tapster.webui.pages.base import Pages
from tapster.webui.pages.library import address, stored_file
from tapster.webui.paging import page_of
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to, page

_BOOK = "/ui/lorebooks/{book}"
_ENTRIES_SHOWN, _VERDICTS_SHOWN = 40, 100


class LorebookPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route(_BOOK, self._book),
            form_route("/ui/lorebooks", self._create),
            form_route(f"{_BOOK}/try", self._try),
            form_route(f"{_BOOK}/entry", self._save),
            form_route(f"{_BOOK}/entry/delete", self._delete),
        ]

    def _owner(self, book: str) -> Profile | None:
        kind, _, character = book.partition(":")
        return roster.find(self.library, character) if kind == "card" else None

    def _create(self, _: Request, form: Posted) -> Response:
        stem = lore_editing.create_book(self.library, form.text("name"))
        return go_to(address("lorebooks", stem))

    def _book(self, request: Request) -> Response:
        book, query = request.path_params["book"], request.query_params.get("q", "").strip()[:200]
        owner = self._owner(book)
        file = None if owner else stored_file(self, "lorebooks", book)
        entries = [e for e in lore_editing.read_entries(self.library, book) if _holds(e, query)]
        part = page_of(entries, _ENTRIES_SHOWN, request.query_params)
        return _entries_page(
            "lorebook",
            book,
            [*part.items, lore_editing.blank_entry()],
            title=f"The lore in {owner.name}'s card" if owner else book,
            file=file,
            part=part,
            query=query,
            attached=list(map(referenced_stem, owner.file.lorebooks)) if owner else [],
        )

    def _try(self, request: Request, form: Posted) -> Response:
        book = request.path_params["book"]
        owner, user = self._owner(book), self.store.personas.or_usual("").name
        verdicts = lore_editing.try_text(
            self.library, book, form.text("text"), owner.char if owner else "", user
        )
        return page("verdicts", verdicts=verdicts, most=_VERDICTS_SHOWN)

    def _save(self, request: Request, form: Posted) -> Response:
        book, values = request.path_params["book"], {name: form.text(name) for name in FIELDS}
        sent = EntryForm(form.text("uid"), values, form.text("version"))
        uid = lore_editing.save_entry(self.library, book, sent)
        saved = [item for item in lore_editing.read_entries(self.library, book) if item.uid == uid]
        return _changed(book, saved if sent.uid else [*saved, lore_editing.blank_entry()])

    def _delete(self, request: Request, form: Posted) -> Response:
        book = request.path_params["book"]
        lore_editing.delete_entry(self.library, book, form.text("uid"), form.text("version"))
        return _changed(book, [])


def _holds(entry: EntryForm, query: str) -> bool:
    text = folded_name(" ".join(entry.values[name] for name in ("comment", "keys", "content")))
    return all(word in text for word in folded_name(query).split())


def _entries_page(name: str, book: str, entries: list[EntryForm], **values: Any) -> Response:
    url = address("lorebooks", book)
    return page(name, url=url, entries=entries, fields=FIELDS, address=address, **values)


def _changed(book: str, entries: list[EntryForm]) -> Response:
    response = _entries_page("lore_entries", book, entries)
    response.headers["HX-Trigger"] = "lore-changed"
    return response
