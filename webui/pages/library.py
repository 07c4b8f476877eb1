"""Lorebooks, samplers and formats as files: listing, editing, renaming and deleting them."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tapster.native.errors import Unavailable
from tapster.presets.files import recycling
from tapster.presets.importing.outcome import counted
from tapster.presets.managing import stored
from tapster.presets.managing.exporting import export_file
from tapster.presets.managing.stored import Stored
from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.records import Chat
from tapster.webui.pages.base import Pages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import download, go_to, page, segment

_FILE = "/ui/library/{kind}/{stem}"
_TITLES = {"lorebooks": "Lorebooks", "samplers": "Samplers", "formats": "Prompt formats"}


def address(kind: str, stem: str) -> str:
    return f"/ui/{'lorebooks' if kind == 'lorebooks' else f'library/{kind}'}/{segment(stem)}"


def _uses(chat: Chat, kind: str, stem: str) -> bool:
    return (
        stem in chat.lorebooks
        if kind == "lorebooks"
        else (kind, stem) == ("samplers", chat.sampler)
    )


def _listing(pages: Pages, kind: str) -> list[Stored]:
    """With the chats among the users of each file."""
    uses = Counter[str]()
    with suppress(Unavailable):
        for chat in pages.store.chats():
            uses.update(stem for stem in (*chat.lorebooks, chat.sampler) if _uses(chat, kind, stem))
    return [
        replace(file, used_by=(*file.used_by, counted(uses[file.stem], "chat")))
        if uses[file.stem]
        else file
        for file in stored.listing(pages.library, kind)
    ]


def shelves(pages: Pages) -> list[tuple[str, str, list[Stored]]]:
    return [(kind, title, _listing(pages, kind)) for kind, title in _TITLES.items()]


def stored_file(pages: Pages, kind: str, stem: str) -> Stored:
    for file in _listing(pages, kind) if kind in _TITLES else ():
        if file.stem == stem:
            return file
    raise HttpError(404, "There is no such file. It may have been renamed or deleted.")


class LibraryPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route("/ui/library", self._library),
            Route(_FILE, self._preset),
            Route(f"{_FILE}/export", self._export),
            form_route(_FILE, self._save),
            form_route(f"{_FILE}/rename", self._rename),
            form_route(f"{_FILE}/duplicate", self._duplicate),
            form_route(f"{_FILE}/delete", self._delete),
        ]

    def _file(self, request: Request) -> Stored:
        return stored_file(self, request.path_params["kind"], request.path_params["stem"])

    def _library(self, request: Request) -> Response:
        return page(
            "library",
            shelves=shelves(self),
            address=address,
            undoable=self.undoable(request),
            recycled=recycling.listed(self.library),
            kept_days=recycling.KEPT_DAYS,
        )

    def _preset(self, request: Request) -> Response:
        file = self._file(request)
        text, version = stored.read_text(self.library, file.kind, file.stem)
        return page("preset", file=file, text=text, version=version, address=address)

    def _export(self, request: Request) -> Response:
        file = self._file(request)
        return download(export_file(self.library, file.kind, file.stem))

    def _save(self, request: Request, form: Posted) -> Response:
        file, text = self._file(request), form.text("text") + "\n"
        stored.save_text(self.library, file.kind, file.stem, text, form.text("version"))
        return go_to("/ui/library")

    def _rename(self, request: Request, form: Posted) -> Response:
        file = self._file(request)
        stem = stored.rename(self.library, file.kind, file.stem, form.text("name"))
        self._follow(file, stem)
        return go_to(address(file.kind, stem))

    def _duplicate(self, request: Request, _: Posted) -> Response:
        file = self._file(request)
        return go_to(address(file.kind, stored.duplicate(self.library, file.kind, file.stem)))

    def _delete(self, request: Request, _: Posted) -> Response:
        file = self._file(request)
        chats = tuple(chat.id for chat in self.store.chats() if _uses(chat, file.kind, file.stem))
        undo_id = stored.delete(self.library, file.kind, file.stem, chats)
        self._follow(file, "")
        return go_to(f"/ui/library?undo={undo_id}")

    def _follow(self, file: Stored, stem: str) -> None:
        """Chats that use the file get its new name, or lose it."""

        def followed(chat: Chat) -> Chat:
            if file.kind == "lorebooks":
                books = (stem if book == file.stem else book for book in chat.lorebooks)
                return replace(chat, lorebooks=tuple(filter(None, books)))
            return replace(chat, sampler=stem) if _uses(chat, file.kind, file.stem) else chat

        for chat in self.store.chats():
            if followed(chat) != chat:
                self.store.change(chat.id, followed)
