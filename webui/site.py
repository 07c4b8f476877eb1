"""Puts the page's parts together."""

from contextlib import suppress
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Route

from tapster.native.errors import Unavailable
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.service import Service
from tapster.webui.chats.database import Database
from tapster.webui.chats.room import Rooms
from tapster.webui.chats.signing import sign_earlier_messages
from tapster.webui.chats.store import ChatStore
from tapster.webui.controls import Controls
from tapster.webui.pages.access import AccessPages
from tapster.webui.pages.base import Pages
from tapster.webui.pages.character_form import CharacterFormPages
from tapster.webui.pages.characters import CharacterPages
from tapster.webui.pages.chat_settings import ChatSettingsPages
from tapster.webui.pages.chats import ChatPages
from tapster.webui.pages.gallery import GalleryPages
from tapster.webui.pages.hub import HubPages
from tapster.webui.pages.imports import ImportPages
from tapster.webui.pages.keeping import KeepingPages
from tapster.webui.pages.library import LibraryPages
from tapster.webui.pages.lorebooks import LorebookPages
from tapster.webui.pages.messages import MessagePages
from tapster.webui.pages.model_settings import ModelSettingsPages
from tapster.webui.pages.models import ModelPages
from tapster.webui.pages.personas import PersonaPages
from tapster.webui.pages.signing import SigningPages
from tapster.webui.pages.socket import SocketPages
from tapster.webui.pages.status import StatusPages
from tapster.webui.rendering import HEADERS

_PARTS: tuple[type[Pages], ...] = (
    GalleryPages,
    ImportPages,
    KeepingPages,
    CharacterPages,
    CharacterFormPages,
    LibraryPages,
    LorebookPages,
    PersonaPages,
    ChatPages,
    ChatSettingsPages,
    MessagePages,
    SocketPages,
    StatusPages,
    AccessPages,
    SigningPages,
    ModelPages,
    ModelSettingsPages,
    HubPages,
)
# Stated here, since Windows takes these from its registry, where they are often wrong.
_TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_STATIC = {file.name: file for file in Path(__file__).with_name("static").iterdir()}


async def _static(request: Request) -> Response:
    if file := _STATIC.get(request.path_params["name"]):
        return FileResponse(
            file, headers=HEADERS | {"Cache-Control": "max-age=600"}, media_type=_TYPES[file.suffix]
        )
    raise HttpError(404, "There is no such file.")


class Site:
    def __init__(
        self, service: Service, controls: Controls, folder_problem: str | None = None
    ) -> None:
        self._service, self._controls = service, controls
        self._database = Database(service.library.folder, folder_problem)
        self._store = ChatStore(self._database)
        # The page names the fault when the chats are first asked for.
        with suppress(Unavailable):
            sign_earlier_messages(self._store, service.library)
        self._rooms = Rooms(self._store, service)

    def routes(self) -> list[BaseRoute]:
        parts = (part(self._service, self._store, self._rooms, self._controls) for part in _PARTS)
        return [
            *(route for part in parts for route in part.routes()),
            Route("/ui/static/{name}", _static),
        ]

    async def close(self) -> None:
        await self._rooms.close()
        self._database.close()
