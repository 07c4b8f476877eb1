"""What each group of routes works with."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tapster.presets.files import recycling, roster
from tapster.presets.files.recycling import Recycled
from tapster.presets.files.roster import Profile
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.service import Service
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.records import Chat, Persona
from tapster.webui.chats.room import Room, Rooms
from tapster.webui.chats.store import ChatStore
from tapster.webui.controls import Controls
from tapster.webui.pages.view import View


class Pages(ABC):
    """Files, SQLite and templates are used in threads, and rooms are changed on the loop."""

    def __init__(
        self, service: Service, store: ChatStore, rooms: Rooms, controls: Controls
    ) -> None:
        self.controls = controls
        self.service, self.library, self.store, self.rooms = service, service.library, store, rooms

    @abstractmethod
    def routes(self) -> list[BaseRoute]: ...

    def person(self, request: HTTPConnection) -> Profile:
        if profile := roster.find(self.library, request.path_params["character"]):
            return profile
        raise HttpError(404, "There is no such character. It may have been deleted.")

    async def room(self, request: HTTPConnection) -> Room:
        return await self.rooms.of(request.path_params["chat"])

    async def view(self, request: HTTPConnection) -> View:
        room = await self.room(request)
        return View.of(room, await run_in_threadpool(room.cast), self.store, self.service)

    def listed(self, chats: Sequence[Chat]) -> list[tuple[Chat, str, str]]:
        """Each with the names of who is in it, and its last words."""
        people, last_words = roster.everyone(self.library), self.store.lines.last_words
        return [
            (chat, Cast(chat, Persona(), self.library, people).heading, last_words(chat.id))
            for chat in chats
        ]

    def undoable(self, request: Request) -> Recycled | None:
        """What the step that led to this page has deleted."""
        wanted = request.query_params.get("undo")
        items = recycling.listed(self.library) if wanted else []
        return next((item for item in items if item.id == wanted), None)

    def model_names(self) -> list[str]:
        return [model.name for model in self.service.models.configured]


class OwnersPages(Pages):
    """With --no-api-key the whole network can chat, but not manage the server."""

    @abstractmethod
    def own_routes(self) -> list[Route]: ...

    def routes(self) -> list[BaseRoute]:
        return list(map(self._guarded, self.own_routes()))

    def _guarded(self, route: Route) -> Route:
        async def endpoint(request: Request) -> Response:
            self.controls.keys.require_owner(request)
            response: Response = await route.endpoint(request)
            return response

        return Route(route.path, endpoint, methods=route.methods)
