"""What is done inside a chat. Each change reaches every open page through its socket."""

from dataclasses import replace
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Route

from tapster.presets.managing.versions import changed_fields, version_of
from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.asking import Action
from tapster.webui.chats.records import Line
from tapster.webui.limits import MOST_UPLOAD_BYTES
from tapster.webui.pages.base import Pages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import HEADERS, done, page

_CHAT = "/ui/chats/{chat}"
_LINE = _CHAT + "/messages/{line:int}"
_EDIT = _LINE + "/edit/{number:int}"
_PICTURE = _CHAT + "/pictures/{picture:int}"
_ACTIONS: tuple[Action, ...] = ("regenerate", "continue", "impersonate")


class MessagePages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            form_route(f"{_CHAT}/send", self._send),
            form_route(f"{_CHAT}/stop", self._stop),
            form_route(f"{_CHAT}/dismiss", self._dismiss),
            *(form_route(f"{_CHAT}/{act}", partial(self._begin, action=act)) for act in _ACTIONS),
            Route(_LINE, self._show),
            Route(f"{_LINE}/prompt", self._inspect),
            Route(_EDIT, self._editor),
            form_route(_EDIT, self._save),
            form_route(f"{_LINE}/delete", self._delete),
            form_route(f"{_LINE}/show/{{number:int}}", self._swipe),
            form_route(f"{_CHAT}/pictures", self._attach, MOST_UPLOAD_BYTES),
            Route(_PICTURE, self._picture),
            form_route(f"{_PICTURE}/delete", self._delete_picture),
        ]

    def _find(self, request: Request) -> Line | None:
        return self.store.lines.find(request.path_params["chat"], request.path_params["line"])

    async def _send(self, request: Request, form: Posted) -> Response:
        room = await self.room(request)
        await room.send(form.text("text"), form.text("receipt")[:64], form.text("speaker"))
        return done()

    async def _stop(self, request: Request, _: Posted) -> Response:
        (await self.room(request)).stop()
        return done()

    async def _dismiss(self, request: Request, _: Posted) -> Response:
        (await self.room(request)).dismiss_suggestion()
        return done()

    async def _begin(self, request: Request, form: Posted, *, action: Action) -> Response:
        await (await self.room(request)).begin(action, form.text("text"))
        return done()

    async def _show(self, request: Request) -> Response:
        view = await self.view(request)
        if line := await run_in_threadpool(self._find, request):
            return await run_in_threadpool(page, "line", view=view, line=line)
        return HTMLResponse("", headers=HEADERS)

    def _inspect(self, request: Request) -> Response:
        line = self.store.lines.require(request.path_params["chat"], request.path_params["line"])
        prompt, lore = self.store.lines.inspection(line) or (None, None)
        swipe = line.swipe
        return page("inspector", figures=swipe.figures, model=swipe.model, prompt=prompt, lore=lore)

    async def _editor(self, request: Request) -> Response:
        """A deleted message has one too, for the text that was being typed into it."""
        view, line = await self.view(request), await run_in_threadpool(self._find, request)
        line_id, number = request.path_params["line"], request.path_params["number"]
        text = line.swipes[_existing(line, number)].text if line else ""
        values = {"line": line, "line_id": line_id, "number": number, "text": text}
        version = version_of({"text": text})
        return await run_in_threadpool(page, "line_form", view=view, version=version, **values)

    async def _save(self, request: Request, form: Posted) -> Response:
        view, text = await self.view(request), form.text("text")

        def save(line: Line) -> bool:
            number = _existing(line, request.path_params["number"])
            old, labels = line.swipes[number], {"text": "This message"}
            if not changed_fields(form.text("version"), {"text": old.text}, {"text": text}, labels):
                return False
            # The space before a story's passage joins it to the last.
            space = old.text.removesuffix(old.text.lstrip()) if view.chat.is_story else ""
            cast, said = view.cast, text
            if "{{" in text:
                setup = cast.setup(cast.everyone.get(line.character, cast.host))
                said = view.room.expanded(cast, setup, text).text
            self.store.lines.choose(view.chat.id, line.id, number, replace(old, text=space + said))
            return True

        await view.room.take_back(request.path_params["line"], save)
        return await self._show(request)

    async def _delete(self, request: Request, _: Posted) -> Response:
        room = await self.room(request)

        def delete(line: Line) -> bool:
            self.store.lines.delete(room.chat_id, line)
            return True

        await room.take_back(request.path_params["line"], delete)
        return done()

    async def _swipe(self, request: Request, _: Posted) -> Response:
        """The version after the last message's last is a new one."""
        room, number = await self.room(request), request.path_params["number"]

        def choose(line: Line) -> bool:
            if number < len(line.swipes):
                self.store.lines.choose(room.chat_id, line.id, number)
                return False
            return self.store.lines.last(room.chat_id, 1)[0].id == line.id

        if await room.change_line(request.path_params["line"], choose):
            await room.begin("swipe")
        return done()

    async def _attach(self, request: Request, form: Posted) -> Response:
        room = await self.room(request)
        try:
            for _, file in form.files("pictures"):
                await run_in_threadpool(self.store.pictures.add, room.chat_id, file)
        finally:
            room.announce(chat=True)
        return done()

    def _picture(self, request: Request) -> Response:
        jpeg = self.store.pictures.jpeg(request.path_params["chat"], request.path_params["picture"])
        return Response(jpeg, headers=HEADERS, media_type="image/jpeg")

    async def _delete_picture(self, request: Request, _: Posted) -> Response:
        room, picture_id = await self.room(request), request.path_params["picture"]
        line_id = await run_in_threadpool(self.store.pictures.delete, room.chat_id, picture_id)
        room.announce(*filter(None, [line_id]), chat=True)
        if line_id:
            await room.take_back(line_id, lambda _: True)
        return done()


def _existing(line: Line, number: int) -> int:
    if number >= len(line.swipes):
        raise HttpError(404, "That message has no such version.")
    return number
