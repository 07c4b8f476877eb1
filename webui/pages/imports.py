"""Dropped files: cards, lorebooks, presets and chats, each with a report of what became of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from tapster.native.errors import RequestError
from tapster.presets.files import roster
from tapster.presets.files.roster import Profile
from tapster.webui.chats.importing import import_chat
from tapster.webui.limits import MOST_UPLOAD_BYTES
from tapster.webui.pages.base import Pages
from tapster.webui.pages.library import address, shelves
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to, page, segment


@dataclass(frozen=True)
class Report:
    text: str
    url: str = ""
    failed: bool = False
    # Set if it can be sent again, to replace the stored one or to stand beside it.
    clashing_file: str = ""


class ImportPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            form_route("/ui/import", self._import, MOST_UPLOAD_BYTES),
            form_route("/ui/characters/{character}/import", self._import_chats, MOST_UPLOAD_BYTES),
        ]

    def _import(self, request: Request, form: Posted) -> Response:
        reports = [self._file(name, file, form.text("how")) for name, file in form.files("files")]
        if request.headers.get("hx-current-url", "").endswith("/ui/library"):
            listed = shelves(self.library)
            return page("imported", reports=reports, people=None, shelves=listed, address=address)
        return page("imported", reports=reports, people=roster.everyone(self.library))

    def _import_chats(self, request: Request, form: Posted) -> Response:
        person = self.person(request)
        if not (files := form.files("file")):
            raise RequestError("Choose a .jsonl file first.")
        reports = [self._chat(name, file, person) for name, file in files]
        if len(reports) == 1 and reports[0].url:
            return go_to(reports[0].url)
        return page("imported", reports=reports, people=None)

    def _file(self, name: str, file: BinaryIO, how: str) -> Report:
        # Imported here, to keep Pillow out of the server's memory.
        from tapster.presets.importing.importer import import_stream
        from tapster.presets.importing.outcome import AlreadyStored, IsAChat

        path = Path(Path(name).name)
        if path.suffix.lower() == ".jsonl":
            return self._chat(name, file)
        try:
            imported = import_stream(
                file, path, self.library, replace=how == "replace", keep_both=how == "keep_both"
            )
        except IsAChat:
            return self._chat(name, file)
        except AlreadyStored as error:
            return Report(f"{name}: {error}", clashing_file=name)
        except RequestError as error:
            return Report(str(error), failed=True)
        url = imported.character and f"/ui/characters/{segment(imported.character)}"
        return Report(f"{name}: {imported.report}", url)

    def _chat(self, name: str, file: BinaryIO, host: Profile | None = None) -> Report:
        file.seek(0)
        try:
            chat, report = import_chat(self.store, self.library, name, file.read(), host)
        except RequestError as error:
            return Report(f"{name}: {error}", failed=True)
        return Report(report, f"/ui/chats/{chat.id}")
