"""What is done inside a chat. Each change reaches every open page through its socket."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.asking import Action
from tapster.webui.chats.records import Line
from tapster.webui.chats.room import Room, Rooms
from tapster.webui.chats.store import ChatStore
from tapster.webui.pages.view import Views
from tapster.webui.posted import posted
from tapster.webui.rendering import done, page

_CHAT = "/ui/chats/{chat}"
_LINE = _CHAT + "/messages/{line:int}"
_ACTIONS: tuple[Action, ...] = ("regenerate", "continue", "impersonate")


class MessagePages:
    def __init__(self, store: ChatStore, rooms: Rooms, views: Views) -> None:
        self._store, self._rooms, self._views = store, rooms, views
        writes: dict[str, Callable[[Request], Awaitable[Response]]] = {
            f"{_CHAT}/send": self._send,
            f"{_CHAT}/stop": self._stop,
            **{f"{_CHAT}/{action}": partial(self._begin, action=action) for action in _ACTIONS},
            f"{_LINE}/edit": self._save,
            f"{_LINE}/delete": self._delete,
            f"{_LINE}/previous": partial(self._swipe, step=-1),
            f"{_LINE}/next": partial(self._swipe, step=1),
        }
        self.routes = [
            Route(_LINE, partial(self._show, template="line")),
            Route(f"{_LINE}/edit", partial(self._show, template="line_form")),
            Route(f"{_LINE}/prompt", self._inspect),
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in writes.items()),
        ]

    def _room(self, request: Request) -> Room:
        return self._rooms[request.path_params["chat"]]

    def _line(self, request: Request) -> Line:
        if line := self._store.line(request.path_params["chat"], request.path_params["line"]):
            return line
        raise HttpError(404, "That message has been deleted.")

    async def _send(self, request: Request) -> Response:
        text = (await posted(request)).text("text")
        self._room(request).send(text)
        return done()

    async def _stop(self, request: Request) -> Response:
        self._room(request).stop()
        return done()

    async def _begin(self, request: Request, *, action: Action) -> Response:
        self._room(request).begin(action)
        return done()

    async def _show(self, request: Request, *, template: str) -> Response:
        return page(
            template, view=self._views.of(request.path_params["chat"]), line=self._line(request)
        )

    async def _inspect(self, request: Request) -> Response:
        line = self._line(request)
        prompt, lore = self._store.inspection(line) or (None, None)
        return page("inspector", figures=line.swipe.figures, prompt=prompt, lore=lore)

    async def _save(self, request: Request) -> Response:
        text = (await posted(request)).text("text")
        room, line = self._room(request), self._line(request)
        room.require_free(line.id)
        self._store.choose(room.chat_id, line.id, line.chosen, replace(line.swipe, text=text))
        room.announce(line.id)
        return await self._show(request, template="line")

    async def _delete(self, request: Request) -> Response:
        room, line = self._room(request), self._line(request)
        room.require_free(line.id)
        self._store.delete_line(room.chat_id, line.id)
        room.announce(line.id)
        return done()

    async def _swipe(self, request: Request, *, step: int) -> Response:
        room, line = self._room(request), self._line(request)
        room.require_free(line.id)
        number = line.chosen + step
        if number == len(line.swipes) and self._store.lines(room.chat_id, 1)[0].id == line.id:
            room.begin("swipe")
        elif 0 <= number < len(line.swipes):
            self._store.choose(room.chat_id, line.id, number)
            room.announce(line.id)
        return done()
