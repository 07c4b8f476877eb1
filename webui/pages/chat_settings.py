"""One chat's settings: its note, its speakers, its persona and its samplers."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from tapster.native.errors import RequestError, TapsterError
from tapster.presets.files import roster
from tapster.presets.files.roster import Profile
from tapster.presets.files.typed import CHAT_SETTINGS, read_typed, typed_number
from tapster.presets.managing.versions import changed_fields, version_of
from tapster.webui.chats import asking
from tapster.webui.chats.asking import Turn
from tapster.webui.chats.records import Chat, Line, Member, Swipe, TurnOrder
from tapster.webui.limits import MOST_MEMBERS, MOST_NOTE_DEPTH
from tapster.webui.pages.base import Pages
from tapster.webui.pages.view import View
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import done, go_to

TURN_ORDERS: dict[TurnOrder, str] = {"all": "Everyone, in turn", "one": "One at a time"}
_TEXTS = {
    "title": "Title",
    "model": "Model",
    "note": "Author's note",
    "system": "System prompt",
    "persona": "Persona",
    "sampler": "Samplers",
}
_LISTS = {"speakers": "Who speaks", "lorebooks": "Lorebooks"}
_LABELS = {
    "note_depth": "Messages after the note",
    "turn_order": "Who answers",
    **_TEXTS,
    **_LISTS,
    **CHAT_SETTINGS,
}


def _fields(chat: Chat) -> dict[str, Any]:
    speakers = [member.character for member in chat.members] or filter(None, [chat.character])
    return {
        **{name: getattr(chat, name) for name in (*_TEXTS, "turn_order", "lorebooks")},
        **{name: chat.settings.get(name, "") for name in CHAT_SETTINGS},
        "note_depth": str(chat.note_depth),
        "speakers": tuple(speakers),
    }


def turn_order_in(text: str) -> TurnOrder:
    return "one" if text == "one" else "all"


def with_speakers(chat: Chat, ids: Sequence[str], people: Mapping[str, Profile]) -> Chat:
    """Two or more make a group, and it stays one while it has a member."""
    known = {member.character: member for member in chat.members}
    chosen = [people[id] for id in dict.fromkeys(ids) if id in people]
    if len(chosen) > MOST_MEMBERS:
        raise RequestError(f"A group can have at most {MOST_MEMBERS} members.")
    if len(chosen) > 1 or (chosen and chat.members):
        members = (known.get(person.id, Member(person.id, person.char)) for person in chosen)
        return replace(chat, members=tuple(members))
    character, name = (chosen[0].id, chosen[0].char) if chosen else ("", "")
    return replace(chat, members=(), character=character, character_name=name)


def _merged(chat: Chat, form: Posted, people: Mapping[str, Profile]) -> Chat:
    sent: dict[str, Any] = {name: form.text(name) for name in _LABELS if form.has(name)}
    # A browser sends nothing for a list in which nothing is ticked.
    sent |= {name: form.texts(name) for name in _LISTS if form.has(name) or form.has("version")}
    stored = _fields(chat)
    changed = changed_fields(form.text("version"), stored, sent, _LABELS)
    fields = stored | {name: sent[name] for name in changed}
    fields["title"] = fields["title"] or chat.title
    settings = {name: fields[name] for name in CHAT_SETTINGS if fields[name]}
    read_typed(settings)
    label = _LABELS["note_depth"]
    depth = int(typed_number(fields["note_depth"] or "0", label, is_whole=True))
    if not 0 <= depth <= MOST_NOTE_DEPTH:
        raise RequestError(f"{label} must be from 0 to {MOST_NOTE_DEPTH:,}.")
    chat = replace(
        chat,
        **{name: fields[name] for name in _TEXTS},
        note_depth=depth,
        turn_order=turn_order_in(fields["turn_order"]),
        lorebooks=fields["lorebooks"],
        settings=settings,
    )
    return with_speakers(chat, fields["speakers"], people) if "speakers" in changed else chat


def _in_force(view: View) -> dict[str, str]:
    """What each sampler is set to, by whichever file or model decides it."""
    values = {}
    with suppress(TapsterError):
        speaker = next((profile.id for _, profile in view.cast.members), "")
        request = asking.build(view.cast, [Line("user", (Swipe("."),))], Turn("reply", speaker))
        settings = view.service.settings_for(request)
        values = dict(settings) | dict(settings.sampling)
    shown = {name: values.get(name) for name in CHAT_SETTINGS}
    return {name: f"{value:g}" for name, value in shown.items() if isinstance(value, int | float)}


def settings_form(view: View, models: list[str]) -> dict[str, Any]:
    chat, library = view.chat, view.cast.library
    gone = {member.character: member.name for member in chat.members}
    gone = gone or ({chat.character: view.cast.char} if chat.character else {})
    people = {id: person.name for id, person in view.cast.everyone.items()}
    return {
        "fields": _fields(chat),
        "version": version_of(_fields(chat)),
        "labels": CHAT_SETTINGS,
        "in_force": _in_force(view),
        "turn_orders": TURN_ORDERS,
        "models": models,
        "people": people | {id: f"{name} (gone)" for id, name in gone.items() if id not in people},
        "personas": {persona.id: persona.name or "User" for persona in view.store.personas.all()},
        "samplers": sorted(library.samplers.paths()),
        "lorebooks": list(dict.fromkeys([*chat.lorebooks, *sorted(library.lorebooks.paths())])),
        "parent": view.store.find(chat.parent),
    }


class ChatSettingsPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            form_route("/ui/chats/{chat}/settings", self._save),
            form_route("/ui/chats/{chat}/mute", partial(self._mute, is_muted=True)),
            form_route("/ui/chats/{chat}/unmute", partial(self._mute, is_muted=False)),
        ]

    async def _save(self, request: Request, form: Posted) -> Response:
        room = await self.room(request)
        people = await run_in_threadpool(roster.everyone, self.library)
        merge = partial(_merged, form=form, people=people)
        await run_in_threadpool(self.store.change, room.chat_id, merge)
        room.settings_changed()
        return go_to(f"/ui/chats/{room.chat_id}")

    async def _mute(self, request: Request, form: Posted, *, is_muted: bool) -> Response:
        def muted(chat: Chat) -> Chat:
            members = (
                replace(member, is_muted=is_muted) if member.character == wanted else member
                for member in chat.members
            )
            return replace(chat, members=tuple(members))

        room, wanted = await self.room(request), form.text("member")
        await run_in_threadpool(self.store.change, room.chat_id, muted)
        room.settings_changed()
        return done()
