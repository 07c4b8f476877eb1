"""The backup, and undoing a deletion or a replacement."""

import tempfile
import time
from dataclasses import replace
from functools import partial

from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from tapster.presets.files import recycling
from tapster.presets.files.keepsakes import Keepsake
from tapster.presets.files.writing import changing
from tapster.presets.managing.undoing import undo
from tapster.webui.chats.records import Chat
from tapster.webui.moving.backup import write_backup
from tapster.webui.pages.base import Pages
from tapster.webui.pages.characters import go_to_character
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import HEADERS, go_to


def _with_file(chat: Chat, kept: Keepsake) -> Chat:
    if kept.kind == "lorebooks":
        return replace(chat, lorebooks=tuple(dict.fromkeys([*chat.lorebooks, kept.stem])))
    return replace(chat, sampler=chat.sampler or kept.stem)


class KeepingPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route("/ui/backup", self._backup),
            form_route("/ui/recycled/{id}/undo", self._undo),
            form_route("/ui/recycled/{id}/discard", self._discard),
        ]

    def _backup(self, _: Request) -> Response:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with changing(self.library, "No backup was made"):
            write_backup(file, self.library, self.store)
        headers = HEADERS | {
            "Content-Disposition": time.strftime("attachment; filename=tapster-%Y-%m-%d.zip"),
            "Content-Length": str(file.tell()),
        }
        file.seek(0)
        pieces = iter(partial(file.read, 2**20), b"")
        return StreamingResponse(
            pieces, 200, headers, "application/zip", BackgroundTask(file.close)
        )

    async def _undo(self, request: Request, _: Posted) -> Response:
        kept = await run_in_threadpool(self._put_back, request.path_params["id"])
        self.rooms.announce_all()
        return go_to_character(kept.id) if kept.id else go_to("/ui/library")

    def _put_back(self, id: str) -> Keepsake:
        kept = undo(self.library, id)
        for chat in filter(None, map(self.store.find, kept.chats)):
            self.store.change(chat.id, partial(_with_file, kept=kept))
        return kept

    def _discard(self, request: Request, _: Posted) -> Response:
        with changing(self.library, "It was not deleted"):
            recycling.discard(self.library, request.path_params["id"])
        return go_to("/ui/library")
