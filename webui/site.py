"""Puts the page's parts together."""

from collections.abc import Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Route

from tapster.proxy.http import page_paths
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.service import Service
from tapster.webui.chats.database import Database
from tapster.webui.chats.room import Rooms
from tapster.webui.chats.store import ChatStore
from tapster.webui.pages.characters import CharacterPages
from tapster.webui.pages.chats import ChatPages
from tapster.webui.pages.messages import MessagePages
from tapster.webui.pages.socket import socket_route
from tapster.webui.pages.status import StatusPages
from tapster.webui.pages.view import Views
from tapster.webui.posted import posted
from tapster.webui.rendering import HEADERS

# Stated here, since Windows takes these from its registry, where they are often wrong.
_TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_STATIC = {file.name: file for file in Path(__file__).with_name("static").iterdir()}
_COOKIE_SECONDS = 365 * 24 * 3600


async def _static(request: Request) -> Response:
    if file := _STATIC.get(request.path_params["name"]):
        return FileResponse(
            file, headers=HEADERS | {"Cache-Control": "max-age=600"}, media_type=_TYPES[file.suffix]
        )
    raise HttpError(404, "There is no such file.")


class Site:
    def __init__(self, service: Service, folder_problem: str | None = None) -> None:
        self._service = service
        self._database = Database(service.library.folder, folder_problem)
        self._store = ChatStore(self._database)
        self._rooms = Rooms(self._store, service)

    def routes(self, opens_page: Callable[[bytes], bool], token: str) -> list[BaseRoute]:
        """A browser that gives a key which `opens_page` gets `token` as its cookie."""

        async def log_in(request: Request) -> Response:
            if not opens_page((await posted(request)).text("key").encode()):
                raise HttpError(
                    403, "That is not the key. The page takes only the first of several."
                )
            response = Response(status_code=204, headers={"HX-Refresh": "true"})
            response.set_cookie(
                page_paths.cookie_name(request),
                token,
                _COOKIE_SECONDS,
                httponly=True,
                samesite="strict",
            )
            return response

        service, store, rooms = self._service, self._store, self._rooms
        views = Views(service, store, rooms)
        return [
            *CharacterPages(service, store).routes,
            *ChatPages(service, store, rooms, views).routes,
            *MessagePages(store, rooms, views).routes,
            *StatusPages(service).routes,
            socket_route(views),
            Route(page_paths.LOGIN, log_in, methods=["POST"]),
            Route("/ui/static/{name}", _static),
        ]

    async def close(self) -> None:
        await self._rooms.close()
        self._database.close()
