"""The user's personas."""

from dataclasses import replace

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tapster.native.errors import RequestError
from tapster.presets.managing.exporting import Export
from tapster.presets.managing.versions import changed_fields, version_of
from tapster.proxy.http import page_paths
from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.persona_file import as_persona_picture, write_personas
from tapster.webui.chats.records import Persona
from tapster.webui.limits import MOST_UPLOAD_BYTES
from tapster.webui.pages.base import Pages
from tapster.webui.posted import Posted, form_route, new_id
from tapster.webui.rendering import LASTING, download, go_to, page

_YOU = "/ui/you"
_LABELS = {"name": "Your name", "description": "Your persona"}


def _fields(persona: Persona) -> dict[str, str]:
    return {"name": persona.name, "description": persona.description}


class PersonaPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            Route(_YOU, self._personas),
            form_route(_YOU, self._save, MOST_UPLOAD_BYTES),
            Route(f"{_YOU}/export", self._export),
            Route(f"{_YOU}/{{persona}}/picture", self._picture),
            form_route(f"{_YOU}/{{persona}}/usual", self._make_usual),
            form_route(f"{_YOU}/{{persona}}/delete", self._delete),
        ]

    def _personas(self, request: Request) -> Response:
        personas = [*self.store.personas.all(), Persona()]
        return page(
            "you",
            personas=[(persona, version_of(_fields(persona))) for persona in personas],
            is_signed_in=page_paths.cookie_name(request) in request.cookies,
        )

    def _export(self, _: Request) -> Response:
        data = write_personas(self.store.personas.all())
        return download(Export("personas.json", data, "application/json"))

    def _picture(self, request: Request) -> Response:
        for persona in self.store.personas.all():
            if persona.id == request.path_params["persona"] and persona.picture:
                return Response(persona.picture, headers=LASTING, media_type="image/webp")
        raise HttpError(404, "This persona has no picture.")

    async def _save(self, request: Request, form: Posted) -> Response:
        sent = {"name": form.text("user"), "description": form.text("persona")}
        if not any(sent.values()):
            raise RequestError("A persona needs a name or a description.")
        picture = b"" if form.text("no_picture") else None
        for _, file in form.files("picture"):
            picture = await run_in_threadpool(as_persona_picture, file.read())

        def merged(stored: Persona) -> Persona:
            changed = changed_fields(form.text("version"), _fields(stored), sent, _LABELS)
            fields = _fields(stored) | {name: sent[name] for name in changed}
            stored = stored if picture is None else replace(stored, picture=picture)
            return replace(stored, name=fields["name"], description=fields["description"])

        persona_id = form.text("persona_id") or new_id(request)
        await run_in_threadpool(self.store.personas.change, persona_id, merged)
        return self._changed()

    async def _make_usual(self, request: Request, _: Posted) -> Response:
        await run_in_threadpool(self.store.personas.make_usual, request.path_params["persona"])
        return self._changed()

    async def _delete(self, request: Request, _: Posted) -> Response:
        await run_in_threadpool(self.store.personas.delete, request.path_params["persona"])
        return self._changed()

    def _changed(self) -> Response:
        self.rooms.announce_all()
        return go_to(_YOU)
