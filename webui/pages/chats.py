"""Whole chats: starting, opening, branching, exporting and deleting them."""

from dataclasses import replace
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tapster.native.errors import RequestError
from tapster.presets.files import roster
from tapster.webui.chats import exporting, starting
from tapster.webui.chats.records import Chat
from tapster.webui.pages.base import Pages
from tapster.webui.pages.characters import go_to_character
from tapster.webui.pages.chat_settings import (
    TURN_ORDERS,
    settings_form,
    turn_order_in,
    with_speakers,
)
from tapster.webui.pages.view import Gap, View
from tapster.webui.posted import Posted, form_route, new_id
from tapster.webui.rendering import download, go_to, page

_CHAT = "/ui/chats/{chat}"
_RECENT_CHATS = 7
_EXPORTS = {"text": exporting.as_text, "group": exporting.as_group}


class ChatPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            form_route("/ui/characters/{character}/chats", self._new),
            form_route("/ui/new-chat", partial(self._new_plain, is_story=False)),
            form_route("/ui/new-story", partial(self._new_plain, is_story=True)),
            Route("/ui/new-group", self._group_form),
            form_route("/ui/new-group", self._new_group),
            Route(_CHAT, self._open),
            Route(f"{_CHAT}/between/{{first:int}}/{{before:int}}", self._between),
            Route(f"{_CHAT}/export", self._export),
            form_route(f"{_CHAT}/messages/{{line:int}}/branch", self._branch),
            form_route(f"{_CHAT}/delete", self._delete),
        ]

    def _start(self, request: Request, chat: Chat) -> Response:
        chat = starting.start(self.store, self.library, replace(chat, id=new_id(request)))
        return go_to(f"/ui/chats/{chat.id}")

    def _new(self, request: Request, _: Posted) -> Response:
        person = self.person(request)
        return self._start(request, Chat(person.id, character_name=person.char))

    def _new_plain(self, request: Request, _: Posted, *, is_story: bool) -> Response:
        return self._start(request, Chat(is_story=is_story))

    def _group_form(self, _: Request) -> Response:
        return page("group_form", people=roster.everyone(self.library), turn_orders=TURN_ORDERS)

    def _new_group(self, request: Request, form: Posted) -> Response:
        chat = Chat(title=form.text("title"), turn_order=turn_order_in(form.text("turn_order")))
        chat = with_speakers(chat, form.texts("members"), roster.everyone(self.library))
        if not chat.members:
            raise RequestError("Tick at least two characters.")
        return self._start(request, chat)

    def _branch(self, request: Request, _: Posted) -> Response:
        chat = self.store.chat(request.path_params["chat"])
        last = self.store.lines.require(chat.id, request.path_params["line"])
        return go_to(f"/ui/chats/{starting.branch(self.store, chat, last, new_id(request)).id}")

    async def _open(self, request: Request) -> Response:
        at = request.query_params.get("at", "")
        line_id = int(at[:18]) if at.isdecimal() else 0
        await (await self.room(request)).greet()
        return await run_in_threadpool(self._whole_page, await self.view(request), line_id)

    def _whole_page(self, view: View, line_id: int) -> Response:
        settings = settings_form(view, self.model_names())
        others = [chat for chat in self.store.chats(_RECENT_CHATS) if chat.id != view.chat.id]
        shown, recent = view.latest_and(line_id), self.listed(others)
        return page("chat", view=view, shown=shown, settings=settings, recent=recent)

    async def _between(self, request: Request) -> Response:
        view = await self.view(request)
        gap = Gap(request.path_params["first"], request.path_params["before"])
        return await run_in_threadpool(lambda: page("lines", view=view, shown=view.within(gap)))

    async def _export(self, request: Request) -> Response:
        export = _EXPORTS.get(request.query_params.get("as", ""), exporting.as_jsonl)
        view = await self.view(request)
        return download(await run_in_threadpool(export, self.store, view.cast))

    async def _delete(self, request: Request, _: Posted) -> Response:
        cast = (await self.view(request)).cast
        await self.rooms.delete(cast.chat.id)
        return go_to_character(cast.host.id) if cast.host else go_to("/")
