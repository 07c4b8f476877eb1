"""The gallery, importing, the character form and the user's own name."""

import asyncio
import json
import re
from pathlib import Path
from typing import BinaryIO

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from tapster.native.errors import RequestError, Unavailable
from tapster.presets.files.errors import BadFile
from tapster.presets.importing import editing
from tapster.presets.importing.editing import CharacterForm
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.service import Service
from tapster.webui import people
from tapster.webui.chats.store import ChatStore
from tapster.webui.posted import Posted, posted, uploaded
from tapster.webui.rendering import HEADERS, go_to, page

_RECENT_CHATS = 4
_LABELS = {"temperature": "Temperature", "min_p": "Min-p", "max_tokens": "Reply length"}


class CharacterPages:
    def __init__(self, service: Service, store: ChatStore) -> None:
        self._service, self._library, self._store = service, service.library, store
        self.routes = [
            Route("/", self._gallery),
            Route("/ui/import", self._import, methods=["POST"]),
            Route("/ui/you", self._you),
            Route("/ui/you", self._save_you, methods=["POST"]),
            Route("/ui/new-character", self._form),
            Route("/ui/new-character", self._save, methods=["POST"]),
            Route("/ui/characters/{stem}", self._character),
            Route("/ui/characters/{stem}/portrait", self._portrait),
            Route("/ui/characters/{stem}/edit", self._form),
            Route("/ui/characters/{stem}/edit", self._save, methods=["POST"]),
        ]

    async def _gallery(self, _: Request) -> Response:
        everyone = await asyncio.to_thread(people.everyone, self._library)
        try:
            chats, problem = self._store.chats(), ""
        except Unavailable as error:
            chats, problem = [], str(error)
        # A chat whose character is gone can be reached from nowhere else.
        shown = [c for n, c in enumerate(chats) if n < _RECENT_CHATS or c.character not in everyone]
        return page("gallery", people=everyone, chats=shown, problem=problem)

    async def _import(self, request: Request) -> Response:
        async with uploaded(request) as form:
            replace = bool(form.text("replace"))
            reports = [
                await asyncio.to_thread(self._import_one, name, file, replace=replace)
                for name, file in form.files("files")
            ]
        everyone = await asyncio.to_thread(people.everyone, self._library)
        return page("imported", people=everyone, reports=reports)

    def _import_one(self, name: str, file: BinaryIO, *, replace: bool) -> tuple[bool, str]:
        # Imported here, to keep Pillow out of the server's memory.
        from tapster.presets.importing.importer import AlreadyStored, import_stream

        try:
            imported = import_stream(file, Path(Path(name).name), self._library, replace=replace)
        except AlreadyStored:
            return (
                False,
                f"{name}: a different file of that name is stored. Tick the box to replace it.",
            )
        except BadFile as error:
            return False, str(error)
        idle = f" No effect here: {', '.join(imported.no_effect)}." if imported.no_effect else ""
        is_card = any(place.startswith("cards/") for place in imported.files)
        return (
            True,
            f"{name}: {imported.what}.{'' if is_card else ' Choose it in a character form.'}{idle}",
        )

    async def _you(self, _: Request) -> Response:
        return page("you", settings=self._store.settings())

    async def _save_you(self, request: Request) -> Response:
        form = await posted(request)
        self._store.save_settings(user=form.text("user"), persona=form.text("persona"))
        return go_to("/")

    async def _character(self, request: Request) -> Response:
        person = people.person(self._library, request.path_params["stem"])
        return page("character", person=person, chats=self._store.chats(person.stem))

    async def _portrait(self, request: Request) -> Response:
        portrait = people.person(self._library, request.path_params["stem"]).portrait
        if portrait is None:
            raise HttpError(404, "This character has no portrait.")
        # Its address changes with the file.
        return FileResponse(
            portrait,
            headers=HEADERS | {"Cache-Control": "private, max-age=31536000"},
            media_type="image/png",
        )

    async def _form(self, request: Request) -> Response:
        stem = request.path_params.get("stem")
        person = people.person(self._library, stem) if stem else None
        fields = editing.read_form(self._library, stem) if stem else CharacterForm()
        choices = {
            kind: sorted(file_set.paths()) for kind, file_set in self._library.file_sets.items()
        }
        choices["models"] = [model.name for model in self._service.model_states()]
        stops = "\n".join(
            json.dumps(stop, ensure_ascii=False)[1:-1].replace('\\"', '"')
            for stop in fields.preset["stop"]
        )
        return page(
            "character_form",
            person=person,
            fields=fields,
            choices=choices,
            stops=stops,
            labels=_LABELS,
        )

    async def _save(self, request: Request) -> Response:
        stem = request.path_params.get("stem")
        if stem:
            people.person(self._library, stem)
        async with uploaded(request) as form:
            portrait = await asyncio.to_thread(_portrait_in, form)
            stem = await asyncio.to_thread(
                editing.save_form, self._library, stem, _fields_in(form), portrait
            )
        return go_to(f"/ui/characters/{stem}")


def _portrait_in(form: Posted) -> bytes | None:
    for _, file in form.files("portrait"):
        from tapster.presets.importing.containers import as_portrait

        try:
            return as_portrait(file.read())
        except ValueError as error:
            raise RequestError(f"The character was not saved: {error}.") from error
    return None


def _unescaped(line: str) -> str:
    letters = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
    return re.sub(r"\\([ntr\\])", lambda found: letters[found[1]], line)


def _fields_in(form: Posted) -> CharacterForm:
    # A stop string's spaces matter.
    stops = tuple(_unescaped(line) for line in re.split(r"\r?\n", form.raw("stop")) if line.strip())
    lists = {"format": form.texts("format"), "lorebooks": form.texts("lorebooks"), "stop": stops}
    return CharacterForm(
        name=form.text("name"),
        card={name: form.text(name) for name in editing.CARD_TEXTS},
        greetings=form.texts("greetings"),
        preset={name: form.text(name) for name in editing.PRESET_TEXTS} | lists,
        settings={name: form.number(name, label) for name, label in _LABELS.items()},
        whole_sentences=bool(form.text("whole_sentences")),
    )
