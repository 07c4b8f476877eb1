"""The form that makes or edits a character's card and preset."""

import json
import re

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tapster.presets.managing import character_form
from tapster.presets.managing.character_form import CharacterForm
from tapster.webui.limits import MOST_UPLOAD_BYTES
from tapster.webui.pages.base import Pages
from tapster.webui.pages.characters import go_to_character
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import page

_PATHS = ("/ui/new-character", "/ui/characters/{character}/edit")


class CharacterFormPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            *(Route(path, self._form) for path in _PATHS),
            *(form_route(path, self._save, MOST_UPLOAD_BYTES) for path in _PATHS),
        ]

    def _form(self, request: Request) -> Response:
        person = self.person(request) if request.path_params else None
        fields = character_form.read_form(self.library, person.id) if person else CharacterForm()
        return page(
            "character_form",
            person=person,
            fields=fields,
            scope=character_form.SCOPE,
            labels=character_form.SETTINGS,
            models=self.model_names(),
            samplers=sorted(self.library.samplers.paths()),
            lorebooks=sorted(self.library.lorebooks.paths()),
            formats=self._formats(list(fields.preset["format"])),
            stops="\n".join(map(_escaped, fields.preset["stop"])),
        )

    def _formats(self, chosen: list[str]) -> list[tuple[str, list[str], str]]:
        """For each menu its label, options and value. A file may name several of one kind."""
        menus = []
        for label, options in character_form.format_choices(self.library).items():
            value = chosen.pop(0) if chosen and chosen[0] in options else ""
            if options:
                menus.append((label, options, value))
        every = sorted(self.library.formats.paths())
        return [*menus, *(("Laid over them", every, name) for name in chosen)]

    async def _save(self, request: Request, form: Posted) -> Response:
        character = await run_in_threadpool(self._write, request, form)
        self.rooms.announce_all()
        return go_to_character(character)

    def _write(self, request: Request, form: Posted) -> str:
        character = self.person(request).id if request.path_params else None
        return character_form.save_form(self.library, character, _fields(form), _portrait(form))


def _portrait(form: Posted) -> bytes | None:
    for _, file in form.files("portrait"):
        # Imported here, to keep Pillow out of the server's memory.
        from tapster.presets.managing.portraits import as_portrait

        return as_portrait(file.read())
    return None


def _escaped(stop: str) -> str:
    return json.dumps(stop, ensure_ascii=False)[1:-1].replace('\\"', '"')


def _unescaped(line: str) -> str:
    letters = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
    return re.sub(r"\\([ntr\\])", lambda found: letters[found[1]], line)


def _fields(form: Posted) -> CharacterForm:
    # A stop string's spaces matter.
    stops = tuple(_unescaped(line) for line in re.split(r"\r?\n", form.raw("stop")) if line.strip())
    lists = {"format": form.texts("format"), "lorebooks": form.texts("lorebooks"), "stop": stops}
    return CharacterForm(
        name=form.text("name"),
        card={name: form.text(name) for name in character_form.CARD_TEXTS},
        greetings=form.texts("greetings"),
        preset={name: form.text(name) for name in character_form.PRESET_TEXTS} | lists,
        settings={name: form.text(name) for name in character_form.SETTINGS},
        whole_sentences=bool(form.text("whole_sentences")),
        version=form.text("version"),
    )
