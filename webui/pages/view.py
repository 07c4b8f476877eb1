"""What the templates are told of an open chat."""

from dataclasses import dataclass
from typing import Any

from tapster.proxy.serving.service import Service
from tapster.webui import people
from tapster.webui.chats.records import Chat
from tapster.webui.chats.room import Room, Rooms
from tapster.webui.chats.store import ChatStore

LINES_SHOWN = 40


@dataclass(frozen=True)
class Activity:
    label: str
    is_wait: bool = True
    # None where nobody knows how far it is.
    share: float | None = None


@dataclass(frozen=True)
class View:
    chat: Chat
    person: people.Person
    names: dict[str, str]
    room: Room
    store: ChatStore
    service: Service

    @property
    def url(self) -> str:
        return f"/ui/chats/{self.chat.id}"

    @property
    def activity(self) -> Activity | None:
        reply = self.room.reply
        if reply is None or reply.completion is None:
            for model in self.service.model_states():
                if model.is_loading:
                    return Activity(f"Loading {model.name}", share=model.loaded_share)
        if reply is None:
            return None
        if reply.is_writing or (
            reply.progress and reply.progress.processed >= reply.progress.total
        ):
            return Activity("Writing", is_wait=False)
        if progress := reply.progress:
            label = f"Reading the prompt: {progress.processed:,} of {progress.total:,} tokens"
            return Activity(label, share=progress.processed / max(1, progress.total))
        return Activity("Waiting for the model")

    def page_of_lines(self, before: int = 2**62) -> dict[str, Any]:
        lines = self.store.lines(self.chat.id, LINES_SHOWN + 1, min(before, 2**62))
        return {"lines": lines[-LINES_SHOWN:], "has_earlier": len(lines) > LINES_SHOWN}


class Views:
    def __init__(self, service: Service, store: ChatStore, rooms: Rooms) -> None:
        self._service, self._store, self._rooms = service, store, rooms

    def of(self, chat_id: str) -> View:
        chat = self._store.chat(chat_id)
        person = people.person_or_stand_in(self._service.library, chat.character)
        names = person.names(self._store.settings())
        return View(chat, person, names, self._rooms[chat_id], self._store, self._service)
