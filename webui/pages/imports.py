"""Dropped files, each with a report of what became of it."""

from contextlib import nullcontext
from functools import partial
from typing import Any, BinaryIO

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from tapster.native.errors import RequestError
from tapster.presets.importing.outcome import OnClash
from tapster.webui.limits import MOST_ARCHIVE_BYTES
from tapster.webui.pages.base import Pages
from tapster.webui.pages.gallery import first_screen
from tapster.webui.pages.library import address, shelves
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to, page

_ON_CLASH = {"replace": OnClash.REPLACE, "keep_both": OnClash.KEEP_BOTH}


def _from_the_start(file: BinaryIO) -> nullcontext[BinaryIO]:
    """An upload is read more than once, and its form closes it."""
    file.seek(0)
    return nullcontext(file)


class ImportPages(Pages):
    def routes(self) -> list[BaseRoute]:
        paths = ("/ui/import", "/ui/characters/{character}/import")
        return [form_route(path, self._import, MOST_ARCHIVE_BYTES) for path in paths]

    def _import(self, request: Request, form: Posted) -> Response:
        # Imported here, to keep Pillow out of the server's memory.
        from tapster.webui.moving.arrivals import Wishes, import_all
        from tapster.webui.moving.trees import Entry

        host = self.person(request).id if request.path_params else ""
        if not (files := [*form.files("files"), *form.files("file")]):
            raise RequestError("Choose a file first.")
        sources = [(name, Entry(partial(_from_the_start, file))) for name, file in files]
        wishes = Wishes(_ON_CLASH.get(form.text("how"), OnClash.REFUSE), host=host)
        reports = import_all(sources, self.library, self.store, wishes)
        if host and len(reports) == 1 and reports[0].chat and not reports[0].choices:
            return go_to(f"/ui/chats/{reports[0].chat}")
        shown: dict[str, Any] = {}
        if "/ui/library" in request.headers.get("hx-current-url", ""):
            shown = {"shelves": shelves(self), "address": address}
        elif not host:
            shown = first_screen(self)
        return page("imported", reports=reports, again=request.url.path, **shown)
