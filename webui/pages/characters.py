"""A character's own screen: its chats, and renaming, duplicating, exporting and deleting it."""

from dataclasses import replace
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Route

from tapster.presets.files.roster import Profile
from tapster.presets.managing import characters
from tapster.presets.managing.exporting import export_character, export_notes
from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.records import Chat
from tapster.webui.pages.base import Pages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import HEADERS, LASTING, download, go_to, page, segment

_CHARACTER = "/ui/characters/{character}"
_EXPORT_FORMS = {
    "zip": "Everything, as a zip",
    "png": "PNG card",
    "json": "JSON card",
    "charx": "CHARX",
    "toml": "Preset",
}


def go_to_character(character: str) -> Response:
    return go_to(f"/ui/characters/{segment(character)}")


class CharacterPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route(_CHARACTER, self._character),
            Route(f"{_CHARACTER}/portrait", self._portrait),
            Route(f"{_CHARACTER}/tile", self._tile),
            Route(f"{_CHARACTER}/export/{{form}}", self._export),
            form_route(f"{_CHARACTER}/rename", self._rename),
            form_route(f"{_CHARACTER}/duplicate", self._duplicate),
            form_route(f"{_CHARACTER}/delete", self._delete),
        ]

    def _character(self, request: Request) -> Response:
        person = self.person(request)
        chats = [chat for chat in self.store.chats() if chat.features(person.id)]
        return page(
            "character",
            person=person,
            chats=[
                (chat, who if chat.members else "", said) for chat, who, said in self.listed(chats)
            ],
            own_chats=sum(not chat.members for chat in chats),
            export_forms=_EXPORT_FORMS,
            export_notes=export_notes(self.library, person.id),
        )

    def _portrait_file(self, request: Request) -> Path:
        if portrait := self.person(request).portrait:
            return portrait
        raise HttpError(404, "This character has no portrait.")

    def _portrait(self, request: Request) -> Response:
        return FileResponse(self._portrait_file(request), headers=HEADERS, media_type="image/png")

    def _tile(self, request: Request) -> Response:
        # Imported here, to keep Pillow out of the server's memory.
        from tapster.presets.managing.portraits import tile

        picture = tile(self._portrait_file(request))
        return Response(picture, headers=LASTING, media_type="image/webp")

    def _export(self, request: Request) -> Response:
        form = request.path_params["form"]
        if form not in _EXPORT_FORMS:
            raise HttpError(404, f"A character is exported as one of {', '.join(_EXPORT_FORMS)}.")
        return download(export_character(self.library, self.person(request).id, form))

    async def _rename(self, request: Request, form: Posted) -> Response:
        person = await run_in_threadpool(self.person, request)
        await run_in_threadpool(characters.rename, self.library, person.id, form.text("name"))
        self.rooms.announce_all()
        return go_to_character(person.id)

    def _duplicate(self, request: Request, _: Posted) -> Response:
        return go_to_character(characters.duplicate(self.library, self.person(request).id))

    async def _delete(self, request: Request, form: Posted) -> Response:
        person = await run_in_threadpool(self.person, request)
        chats = await run_in_threadpool(self.store.chats)
        undo_id = await run_in_threadpool(characters.delete, self.library, person.id)
        for chat in chats:
            if form.text("with_chats") and chat.features(person.id) and not chat.members:
                await self.rooms.delete(chat.id)
            elif chat.character == person.id and chat.character_name != person.char:
                await run_in_threadpool(self._keep_name, chat, person)
        self.rooms.announce_all()
        return go_to(f"/?undo={undo_id}")

    def _keep_name(self, chat: Chat, person: Profile) -> None:
        self.store.change(chat.id, lambda chat: replace(chat, character_name=person.char))
