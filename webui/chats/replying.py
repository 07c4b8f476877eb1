"""One reply, from its request to the store. Each piece is stored before it is shown."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, islice

from starlette.concurrency import run_in_threadpool

from tapster.native.events import Done, Progress, Text
from tapster.presets.building.selection import select_preset
from tapster.presets.request import Request
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.completion import Completion
from tapster.proxy.serving.service import Service
from tapster.webui.chats import asking
from tapster.webui.chats.asking import Turn
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.records import Figures, Line, Swipe
from tapster.webui.chats.store import ChatStore

_SOURCE = "Chat page"
# Until some model has told its own.
_LARGE_CONTEXT = 2**17
# Tokens that come faster than this are stored and shown together.
_FRAME_SECONDS = 0.04


class RunningReply:
    def __init__(
        self, chat_id: str, turn: Turn, last: Line | None, store: ChatStore, service: Service
    ) -> None:
        """`last` is the message that is continued or gets another version."""
        self.turn, self._last = turn, last
        self._chat_id, self._store, self._service = chat_id, store, service
        # Where the text goes. A new message has no id until its first token.
        self.line_id = last.id if last else None
        self._number, self._written = len(last.swipes) if last else 0, Swipe("")
        if last and turn.action == "continue":
            self._number, self._written = last.chosen, last.swipe
        # What has been stored of it, and so may be shown.
        self.shown: Swipe | None = None
        # A group's member, by name.
        self.speaker = ""
        self._cast: Cast | None = None
        self.progress: Progress | None = None
        self.completion: Completion | None = None
        self.done: Done | None = None
        self.is_stopped = False
        # Set if the latest messages have pictures, and the model sees none.
        self.lacks_pictures = False
        self._began, self._has_text = time.perf_counter(), False
        self._reading: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    def stop(self) -> None:
        self.is_stopped = True
        if self.completion:
            self.completion.cancel()
        elif self._reading:
            self._reading.cancel()

    async def run(self, announce: Callable[..., None]) -> None:
        """Reading and storing are apart, so that stopping never cuts a write short."""
        if self.is_stopped:
            return
        self._reading = reading = asyncio.create_task(self._read())
        reading.add_done_callback(lambda _: self._changed.set())
        try:
            is_over = False
            while not is_over:
                await self._changed.wait()
                self._changed.clear()
                is_over = reading.done()
                await self._show(announce)
                if self.shown:
                    await asyncio.wait([reading], timeout=_FRAME_SECONDS)
        finally:
            reading.cancel()
            if self.completion:
                self.completion.cancel()
        has_failed = not (self.done or self.is_stopped)
        if self._last and self.turn.action == "regenerate" and self.shown and has_failed:
            await run_in_threadpool(
                self._store.lines.choose, self._chat_id, self._last.id, self._last.chosen
            )
        if not reading.cancelled():
            reading.result()

    async def _show(self, announce: Callable[..., None]) -> None:
        swipe, is_first = self._written, self.shown is None
        if self._has_text and swipe != self.shown:
            if self.turn.action != "impersonate":
                await run_in_threadpool(self._save, swipe, is_first=is_first)
            self.shown = swipe
            announce(*filter(None, [is_first and self.line_id]))
        else:
            announce()

    async def _read(self) -> None:
        await self._service.models.started.wait()
        request = await self.request()
        self.completion = await self._service.complete(Batch([request]), _SOURCE)
        variables = dict(self.completion.replies[0].variables)
        self._written = replace(self._written, model=self.completion.model, variables=variables)
        self._changed.set()
        while item := await self.completion.next_event():
            event = item[1]
            if isinstance(event, Progress):
                self.progress = event
            elif isinstance(event, Text) and event.text:
                self._add(event)
            elif isinstance(event, Done):
                first_at = self.completion.replies[0].first_token_at
                figures = Figures.of(event, first_at and first_at - self._began)
                self.done, self._written = event, replace(self._written, figures=figures)
            self._changed.set()

    def _add(self, piece: Text) -> None:
        field = "reasoning" if piece.is_reasoning else "text"
        text = getattr(self._written, field) + piece.text
        if self.speaker and self.turn.action != "impersonate":
            # In a group it begins with the space after the speaker's name.
            text = text.lstrip(" ")
        self._written = replace(self._written, figures=None, **{field: text})
        self._has_text |= bool(text)

    async def request(self, *, is_unsent: bool = False) -> Request:
        """With `is_unsent`, the turn's draft stands for the user's next message."""
        cast, lines = await run_in_threadpool(self._recent, is_unsent=is_unsent)
        request = await run_in_threadpool(asking.build, cast, lines, self.turn)
        if not any(line.picture_ids for line in lines):
            return request
        if not await self._sees_pictures(request, may_load=not is_unsent):
            self.lacks_pictures = any(line.picture_ids for line in lines[-2:])
            return request
        loaded = (self._store.pictures.loaded(self._chat_id, line) for line in lines)
        return await run_in_threadpool(lambda: asking.build(cast, list(loaded), self.turn))

    async def _sees_pictures(self, request: Request, *, may_load: bool) -> bool:
        selection = await run_in_threadpool(select_preset, request, self._service.library)
        state = self._service.models.named(request.model or selection.model)
        if state.info or not may_load:
            return bool(state.info and state.info.sees_pictures)
        # That is known only once the model has been loaded.
        async with self._service.models.using(state.name) as model:
            return model.info.sees_pictures

    def _recent(self, *, is_unsent: bool) -> tuple[Cast, list[Line]]:
        store, turn, chat_id = self._store, self.turn, self._chat_id
        chat = store.chat(chat_id)
        self._cast = cast = Cast.of(chat, store, self._service.library)
        if chat.members and (profile := cast.speaker(turn.character)):
            self.speaker = profile.char
        lines = store.lines.backwards(chat_id)
        if turn.action in ("swipe", "regenerate"):
            # The last message is the one to write again.
            lines = islice(lines, 1, None)
        if is_unsent:
            # Counted as the sent message will be, so that both prompts begin alike.
            waiting = store.pictures.waiting(chat_id)
            typed = Line("user", (Swipe(turn.draft),), picture_ids=waiting, position=-1)
            lines = chain([typed], lines)
        context = max(model.context or _LARGE_CONTEXT for model in self._service.models.configured)
        return cast, asking.recent_lines(lines, context)

    def _save(self, swipe: Swipe, *, is_first: bool) -> None:
        lines, chat_id = self._store.lines, self._chat_id
        if self.line_id is None:
            assert self._cast
            line = Line("assistant", (swipe,), character=self.turn.character)
            self.line_id = lines.append(chat_id, self._cast.signed(line))
        else:
            lines.choose(chat_id, self.line_id, self._number, swipe)
        if is_first:
            assert self.completion
            served = self.completion.replies[0]
            lore = [(item.comment or ", ".join(item.keys), item.content) for item in served.lore]
            lines.save_inspection(self.line_id, self._number, (served.prompt_text, lore))
            if served.variables:
                variables = dict(served.variables)
                self._store.change(chat_id, lambda chat: replace(chat, variables=variables))
