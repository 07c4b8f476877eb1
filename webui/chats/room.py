"""An open chat: its running reply, which belongs to no page, and the pages that watch it."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from tapster.native.errors import OWN_FAULT, TapsterError
from tapster.native.events import Done, Event, Progress, Text
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.completion import Completion
from tapster.proxy.serving.service import Service
from tapster.webui.chats import asking
from tapster.webui.chats.asking import Action
from tapster.webui.chats.records import Figures, Line, Swipe
from tapster.webui.chats.store import ChatStore

log = logging.getLogger(__name__)

_SOURCE = "Chat page"
# Until some model has told its own.
_LARGE_CONTEXT = 2**17


@dataclass
class RunningReply:
    action: Action
    # Where the text goes. A new message has no id until its first token.
    line_id: int | None = None
    number: int = 0
    swipe: Swipe = field(default_factory=lambda: Swipe(""))
    began: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    progress: Progress | None = None
    completion: Completion | None = None

    @property
    def is_writing(self) -> bool:
        return self.first_token_seconds is not None


@dataclass(eq=False)
class Watcher:
    """What one page has not been sent yet. Changes merge, so a slow page builds no backlog."""

    lines: set[int] = field(default_factory=set)
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Room:
    def __init__(self, chat_id: str, store: ChatStore, service: Service) -> None:
        self.chat_id, self._store, self._service = chat_id, store, service
        self.watchers: set[Watcher] = set()
        self.reply: RunningReply | None = None
        self.ended: RunningReply | None = None
        self.error = ""
        self._replying: asyncio.Task[None] | None = None
        self._warming: asyncio.Task[None] | None = None
        self._draft: str | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.watchers or self.reply or (self._warming and not self._warming.done()))

    def announce(self, *line_ids: int) -> None:
        for watcher in self.watchers:
            watcher.lines.update(line_ids)
            watcher.woken.set()

    def require_free(self, line_id: int | None = None) -> None:
        if self.reply and line_id in (None, self.reply.line_id):
            raise HttpError(409, "A reply is still being written. Wait for it, or press Stop.")

    def send(self, text: str) -> None:
        self.require_free()
        if text:
            self.announce(self._store.append(self.chat_id, Line("user", (Swipe(text),))))
        self.begin("reply")

    def begin(self, action: Action) -> None:
        self.require_free()
        reply = RunningReply(action)
        if action in ("swipe", "regenerate", "continue"):
            last = next(iter(self._store.lines(self.chat_id, 1)), None)
            if last is None or last.role != "assistant" or last.is_hidden:
                reply.action = "reply"
            else:
                reply.line_id = last.id
                reply.number = len(last.swipes) if action == "swipe" else last.chosen
                reply.swipe = last.swipe if action == "continue" else reply.swipe
        self.reply, self.ended, self.error, self._draft = reply, None, "", None
        self._replying = asyncio.create_task(self._write(reply))
        self._replying.add_done_callback(lambda _: self._end(reply))
        self.announce()

    def stop(self) -> None:
        if self.reply and self.reply.completion:
            self.reply.completion.cancel()
        elif self._replying:
            self._replying.cancel()

    async def close(self) -> None:
        tasks = [task for task in (self._replying, self._warming) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, action: Action, draft: str | None = None) -> Completion:
        chat = self._store.chat(self.chat_id)
        context = max(model.context or _LARGE_CONTEXT for model in self._service.model_states())
        lines = self._store.backwards(chat.id)
        if action in ("swipe", "regenerate"):
            # The last message is the one to write again.
            lines = islice(lines, 1, None)
        if draft is not None:
            # Counted as the sent message will be, so that both prompts begin alike.
            lines = chain([Line("user", (Swipe(draft),), position=-1)], lines)
        messages = asking.recent_messages(lines, context)
        request = asking.build(
            chat, messages, action, self._store.settings(), is_warmup=draft is not None
        )
        return await self._service.complete(Batch([request]), _SOURCE)

    async def _write(self, reply: RunningReply) -> None:
        try:
            await self._service.wait_until_loaded()
            reply.completion = completion = await self._ask(reply.action)
            self.announce()
            while item := await completion.next_event():
                self._take(reply, item[1])
        except TapsterError as error:
            self.error = str(error)
        except Exception:
            log.exception("A reply on the chat page failed.")
            self.error = OWN_FAULT
        finally:
            if reply.completion:
                reply.completion.cancel()

    def _end(self, reply: RunningReply) -> None:
        self.reply, self.ended = None, replace(reply, completion=None)
        self.announce(*filter(None, [reply.line_id]))

    def _take(self, reply: RunningReply, event: Event) -> None:
        if isinstance(event, Progress):
            reply.progress = event
        elif isinstance(event, Text) and event.text:
            field = "reasoning" if event.is_reasoning else "text"
            reply.swipe = replace(
                reply.swipe, figures=None, **{field: getattr(reply.swipe, field) + event.text}
            )
            self._save(reply)
        elif isinstance(event, Done) and reply.is_writing:
            reply.swipe = replace(reply.swipe, figures=Figures.of(event, reply.first_token_seconds))
            self._save(reply)
        elif isinstance(event, Done) and event.finish != "cancelled":
            self.error = "The model ended its turn without writing anything. Try again."
        self.announce()

    def _save(self, reply: RunningReply) -> None:
        """Before it is shown, so that whatever was seen survives a crash."""
        assert reply.completion
        is_first, served = not reply.is_writing, reply.completion.replies[0]
        reply.first_token_seconds = (served.first_token_at or time.perf_counter()) - reply.began
        if reply.action == "impersonate":
            return
        if reply.line_id is None:
            reply.line_id = self._store.append(self.chat_id, Line("assistant", (reply.swipe,)))
        else:
            self._store.choose(self.chat_id, reply.line_id, reply.number, reply.swipe)
        if is_first:
            lore = [
                (entry.comment or ", ".join(entry.keys), entry.content) for entry in served.lore
            ]
            self._store.save_inspection(reply.line_id, reply.number, served.prompt_text, lore)
            self.announce(reply.line_id)

    def warm_cache(self, draft: str) -> None:
        """Evaluates the chat with this draft, once the last draft is through."""
        self._draft = draft
        if not self._warming or self._warming.done():
            self._warming = asyncio.create_task(self._warm_cache())

    async def _warm_cache(self) -> None:
        await self._service.wait_until_loaded()
        while self._draft is not None and not self.reply:
            draft, self._draft = self._draft, None
            # Whatever is wrong will be shown when the message is sent.
            with suppress(TapsterError):
                completion = await self._ask("reply", draft)
                try:
                    await completion.finished.wait()
                finally:
                    completion.cancel()


class Rooms:
    def __init__(self, store: ChatStore, service: Service) -> None:
        self._store, self._service = store, service
        self._open: dict[str, Room] = {}

    def __getitem__(self, chat_id: str) -> Room:
        """Use it before awaiting anything: an idle room is dropped when another is asked for."""
        self._store.chat(chat_id)
        self._open = {
            key: room for key, room in self._open.items() if key == chat_id or not room.is_idle
        }
        return self._open.setdefault(chat_id, Room(chat_id, self._store, self._service))

    async def close(self) -> None:
        await asyncio.gather(*(room.close() for room in self._open.values()))
