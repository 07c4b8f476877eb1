"""Whole chats: starting, opening, importing, exporting and deleting them."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.native.errors import RequestError
from tapster.presets.building.macros import expand
from tapster.presets.files.names import file_stem
from tapster.proxy.serving.service import Service
from tapster.webui import people
from tapster.webui.chats import jsonl
from tapster.webui.chats.records import Chat, Line, Swipe
from tapster.webui.chats.room import Rooms
from tapster.webui.chats.store import ChatStore
from tapster.webui.pages.view import Views
from tapster.webui.posted import posted, uploaded
from tapster.webui.rendering import HEADERS, go_to, page


class ChatPages:
    def __init__(self, service: Service, store: ChatStore, rooms: Rooms, views: Views) -> None:
        self._service, self._store, self._rooms, self._views = service, store, rooms, views
        self.routes = [
            Route("/ui/characters/{stem}/chats", self._new, methods=["POST"]),
            Route("/ui/characters/{stem}/import", self._import, methods=["POST"]),
            Route("/ui/chats/{chat}", self._open),
            Route("/ui/chats/{chat}/earlier/{before:int}", self._earlier),
            Route("/ui/chats/{chat}/export", self._export),
            Route("/ui/chats/{chat}/settings", self._save_settings, methods=["POST"]),
            Route("/ui/chats/{chat}/delete", self._delete, methods=["POST"]),
        ]

    async def _new(self, request: Request) -> Response:
        person = people.person(self._service.library, request.path_params["stem"])
        settings, card = self._store.settings(), person.card
        values = person.names(settings) | {"persona": settings.get("persona", "")}
        greetings = tuple(
            Swipe(expand(text, values))
            for text in (card.first_mes, *card.alternate_greetings)
            if text
        )
        lines = [Line("assistant", greetings, sent=time.time())] if greetings else []
        chat = self._store.create(Chat(person.stem, time.strftime("Chat of %d %B")), lines)
        return go_to(f"/ui/chats/{chat.id}")

    async def _import(self, request: Request) -> Response:
        person = people.person(self._service.library, request.path_params["stem"])
        async with uploaded(request) as form:
            if not (files := form.files("file")):
                raise RequestError("Choose a .jsonl file first.")
            name, file = files[0]
            chat, lines = await asyncio.to_thread(
                lambda: jsonl.read_chat(file.read(), person.stem, Path(name).stem)
            )
        return go_to(f"/ui/chats/{self._store.create(chat, lines).id}")

    async def _open(self, request: Request) -> Response:
        view = self._views.of(request.path_params["chat"])
        return page(
            "chat",
            view=view,
            models=[model.name for model in self._service.model_states()],
            **view.page_of_lines(),
        )

    async def _earlier(self, request: Request) -> Response:
        view = self._views.of(request.path_params["chat"])
        return page("lines", view=view, **view.page_of_lines(request.path_params["before"]))

    async def _export(self, request: Request) -> Response:
        view = self._views.of(request.path_params["chat"])
        data = await asyncio.to_thread(
            jsonl.write_chat, view.chat, self._store.lines(view.chat.id), view.names
        )
        name = quote(file_stem(f"{view.person.name} {view.chat.title}"))
        saved_as = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}.jsonl"}
        return Response(data, headers=HEADERS | saved_as, media_type="application/jsonl")

    async def _save_settings(self, request: Request) -> Response:
        form = await posted(request)
        chat = self._store.chat(request.path_params["chat"])
        depth = form.number("note_depth", "The depth") or 0
        if not (isinstance(depth, int) and 0 <= depth <= jsonl.MOST_NOTE_DEPTH):
            raise RequestError(
                f"The depth must be a whole number from 0 to {jsonl.MOST_NOTE_DEPTH:,}."
            )
        title, model, note = form.text("title") or chat.title, form.text("model"), form.text("note")
        self._store.update(replace(chat, title=title, model=model, note=note, note_depth=depth))
        return go_to(f"/ui/chats/{chat.id}")

    async def _delete(self, request: Request) -> Response:
        chat = self._store.chat(request.path_params["chat"])
        room = self._rooms[chat.id]
        self._store.delete(chat.id)
        await room.close()
        room.announce()
        await self._service.forget(chat.cache_owner)
        is_known = chat.character in self._service.library.characters.paths()
        return go_to(f"/ui/characters/{chat.character}" if is_known else "/")
