"""An open chat: its running reply, which belongs to no page, and the pages that watch it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

from tapster.native.errors import OWN_FAULT, PromptTooLong, RequestError, TapsterError
from tapster.presets.building.page_text import expand_message
from tapster.presets.chat_setup import ChatSetup
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.service import Service
from tapster.webui.chats.asking import Action, Turn
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.records import Line, Swipe
from tapster.webui.chats.replying import RunningReply
from tapster.webui.chats.starting import greet_again
from tapster.webui.chats.store import ChatStore, NoSuchChat

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# How far back a repeated send is recognised, and a group's last speaker is looked for.
_LATEST = 40


@dataclass(eq=False)
class Watcher:
    """What one page has not been sent yet. Changes merge, so a slow page builds no backlog."""

    lines: set[int] = field(default_factory=set)
    # Whether anything but the messages has changed.
    chat: bool = False
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Room:
    def __init__(self, chat_id: str, store: ChatStore, service: Service) -> None:
        self.chat_id, self._store, self._service = chat_id, store, service
        self.watchers: set[Watcher] = set()
        self.reply: RunningReply | None = None
        self.ended: RunningReply | None = None
        self._error = self.notice = ""
        self._models_at_error: list[tuple[str, str | None]] = []
        self.is_closed = False
        # Held from looking at the chat until what follows from that has been written.
        self._lock = asyncio.Lock()
        self._replying: asyncio.Task[None] | None = None
        self._warming: asyncio.Task[None] | None = None
        self._draft: str | None = None
        self._last_draft = ""
        self._taken_back: list[Line] = []

    def cast(self) -> Cast:
        return Cast.of(self._store.chat(self.chat_id), self._store, self._service.library)

    def _models(self) -> list[tuple[str, str | None]]:
        return [(model.name, model.problem) for model in self._service.models.configured]

    @property
    def error(self) -> str:
        """It holds no longer once another model has been chosen, or the broken one mended."""
        return self._error if self._models() == self._models_at_error else ""

    @error.setter
    def error(self, text: str) -> None:
        self._error, self._models_at_error = text, self._models()

    def settings_changed(self) -> None:
        self.error = self.notice = ""
        self.announce(chat=True)

    async def greet(self) -> None:
        async with self._lock:
            await self._greet()

    async def _greet(self) -> None:
        with suppress(RequestError):
            if ids := await run_in_threadpool(lambda: greet_again(self._store, self.cast())):
                self.announce(*ids)

    def announce(self, *line_ids: int, chat: bool = False) -> None:
        for watcher in self.watchers:
            watcher.lines.update(line_ids)
            watcher.chat |= chat
            watcher.woken.set()

    def _require_free(self, line_id: int | None = None) -> None:
        if self.is_closed:
            raise NoSuchChat
        if self.reply and line_id in (None, self.reply.line_id):
            raise HttpError(409, "A reply is still being written. Wait for it, or press Stop.")

    async def change_line(self, line_id: int, change: Callable[[Line], Result]) -> Result:
        """`change` runs in a thread, with the message as it is now."""
        async with self._lock:
            self._require_free(line_id)
            result = await run_in_threadpool(
                lambda: change(self._store.lines.require(self.chat_id, line_id))
            )
            self.announce(line_id)
            return result

    async def take_back(self, line_id: int, change: Callable[[Line], bool]) -> None:
        """As `change_line`, for an edit or a deletion. `change` says whether it made one."""
        if old := await self.change_line(line_id, lambda line: line if change(line) else None):
            # A running reply has the old text in its prompt, and may yet store that.
            self._taken_back += [old] * bool(self.reply)
            await self._forget_text(old)

    async def _forget_text(self, line: Line) -> None:
        if self._warming:
            self._warming.cancel()
            await asyncio.wait([self._warming])
        chat = await run_in_threadpool(self._store.chat, self.chat_id)
        await self._service.take_back(chat.cache_owner)
        await run_in_threadpool(self._store.lines.forget_prompts, self.chat_id, line)
        self.warm_cache(self._last_draft)

    async def send(self, text: str, receipt: str = "", speaker: str = "") -> None:
        """A send that is repeated with its receipt does nothing."""
        async with self._lock:
            latest = await run_in_threadpool(self._store.lines.last, self.chat_id, _LATEST)
            if receipt and any(line.receipt == receipt for line in latest):
                return
            self._require_free()
            await self._greet()
            line, speakers = await run_in_threadpool(self._say, text, receipt, speaker, latest)
            if line:
                self.announce(line.id, chat=bool(line.picture_ids))
            self._start([Turn("reply", character) for character in speakers])

    def _say(
        self, text: str, receipt: str, speaker: str, latest: list[Line]
    ) -> tuple[Line | None, list[str]]:
        cast, pictures = self.cast(), self._store.pictures.waiting(self.chat_id)
        speakers = [speaker] if speaker else cast.next_speakers(text, latest)
        if not (text or pictures):
            return None, speakers
        setup = cast.setup(cast.speaker(speakers[0]) if speakers else None)
        if cast.chat.greeted and not cast.chat.members and latest:
            # The greeting that is shown need not be the first.
            setup = replace(setup, variables=latest[-1].swipe.variables or setup.variables)
        line = Line(
            "user", (self.expanded(cast, setup, text),), receipt=receipt, picture_ids=pictures
        )
        return replace(line, id=self._store.lines.append(self.chat_id, cast.signed(line))), speakers

    def expanded(self, cast: Cast, setup: ChatSetup, text: str) -> Swipe:
        """What its macros set is stored with the chat."""
        text, variables = expand_message(self._service.library, setup, text)
        if variables != cast.chat.variables:
            self._store.change(self.chat_id, lambda chat: replace(chat, variables=variables))
        return Swipe(text, variables=variables)

    async def begin(self, action: Action, draft: str = "") -> None:
        async with self._lock:
            self._require_free()
            self._start(*await run_in_threadpool(self._plan, action, draft))

    def _plan(self, action: Action, draft: str) -> tuple[list[Turn], Line | None]:
        cast, latest = self.cast(), self._store.lines.last(self.chat_id, _LATEST)
        if action == "impersonate":
            anyone = [profile.id for _, profile in cast.members]
            return [Turn(action, next(iter(anyone), ""), draft)], None
        if latest and latest[-1].role == "assistant" and not latest[-1].is_hidden:
            return [Turn(action, cast.character_of(latest[-1]))], latest[-1]
        said = latest[-1].swipe.text if latest else ""
        return [Turn("reply", character) for character in cast.next_speakers(said, latest)], None

    def _start(self, turns: list[Turn], last: Line | None = None) -> None:
        self.ended, self.error, self._draft, self._last_draft = None, "", None, ""
        self.notice = "" if turns else "Everyone is muted. Press a name to hear from them."
        if turns:
            self.reply = RunningReply(self.chat_id, turns[0], last, self._store, self._service)
            self._replying = asyncio.create_task(self._write(turns[1:]))
        self.announce()

    async def _write(self, later: list[Turn]) -> None:
        while reply := self.reply:
            await self._run(reply)
            while self._taken_back:
                with suppress(TapsterError):
                    await self._forget_text(self._taken_back.pop())
            self.reply, self.ended, reply.completion = None, reply, None
            if later and not (reply.is_stopped or self.error):
                turn = later.pop(0)
                self.reply = RunningReply(self.chat_id, turn, None, self._store, self._service)
            self.announce(*filter(None, [reply.line_id]))

    async def _run(self, reply: RunningReply) -> None:
        try:
            await reply.run(self.announce)
        except PromptTooLong as error:
            self.error = (
                f"The character and the last message take {error.tokens:,} tokens, which leaves "
                f"no room for a reply in a context of {error.context:,}. Shorten one of them, or "
                "raise the context under Models."
            )
        except TapsterError as error:
            self.error = str(error)
        except Exception:
            log.exception("A reply on the chat page failed.")
            self.error = OWN_FAULT
        if not (reply.shown or reply.is_stopped or self.error):
            is_continued = reply.turn.action == "continue"
            who = reply.speaker or "The model"
            self.notice = f"{who} had nothing to {'add' if is_continued else 'say'}."
        elif reply.lacks_pictures:
            self.notice = "This model sees no pictures, so it got only the text."

    def stop(self) -> None:
        """In a group, also the turns that were to follow."""
        if self.reply:
            self.reply.stop()

    def dismiss_suggestion(self) -> None:
        if self.reply and self.reply.turn.action == "impersonate":
            raise RequestError("The suggestion is still being written. Press Stop first.")
        self.ended = None
        self.announce()

    async def close(self) -> None:
        """Nothing is written or asked for afterwards."""
        async with self._lock:
            self.is_closed = True
            self.stop()
            if self._warming:
                self._warming.cancel()
            tasks = [task for task in (self._replying, self._warming) if task]
            await asyncio.gather(*tasks, return_exceptions=True)

    def warm_cache(self, draft: str) -> None:
        """Has the model read the chat with this draft."""
        self._draft = self._last_draft = draft
        if not self.is_closed and (not self._warming or self._warming.done()):
            self._warming = asyncio.create_task(self._warm_cache())

    async def _warm_cache(self) -> None:
        while self._draft is not None and not self.reply:
            draft, self._draft = self._draft, None
            # Whatever is wrong will be shown when the message is sent.
            with suppress(TapsterError):
                if (turn := await run_in_threadpool(self._warm_up, draft)) and not self.reply:
                    reply = RunningReply(self.chat_id, turn, None, self._store, self._service)
                    await self._service.tell([await reply.request(is_unsent=True)])

    def _warm_up(self, draft: str) -> Turn | None:
        cast = self.cast()
        latest = self._store.lines.last(self.chat_id, _LATEST) if cast.chat.members else []
        speakers = cast.next_speakers(draft, latest)
        return Turn("reply", speakers[0], draft) if speakers else None


class Rooms:
    def __init__(self, store: ChatStore, service: Service) -> None:
        self._store, self._service = store, service
        self._open: dict[str, Room] = {}

    async def of(self, chat_id: str) -> Room:
        if chat_id not in self._open:
            await run_in_threadpool(self._store.chat, chat_id)
        return self._open.setdefault(chat_id, Room(chat_id, self._store, self._service))

    def announce_all(self) -> None:
        """After a change to a character or a persona, which any chat may show."""
        for room in self._open.values():
            room.settings_changed()

    async def delete(self, chat_id: str) -> None:
        """From the file, from every open page, and from the cache."""
        room = await self.of(chat_id)
        chat = await run_in_threadpool(self._store.chat, chat_id)
        await room.close()
        try:
            await self._service.forget(chat.cache_owner)
            await run_in_threadpool(self._store.delete, chat_id)
        except BaseException:
            room.is_closed = False
            raise
        self._open.pop(chat_id, None)
        room.announce(chat=True)

    async def delete_leftovers(self) -> None:
        for chat in await run_in_threadpool(self._store.leftovers):
            await run_in_threadpool(self._store.delete, chat.id)

    async def close(self) -> None:
        await asyncio.gather(*(room.close() for room in self._open.values()))
