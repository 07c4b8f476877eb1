"""An open chat: its running reply, which belongs to no page, and the pages that watch it."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from tapster.native.errors import OWN_FAULT, Refused, TapsterError
from tapster.native.events import Done, Event, Progress, Text
from tapster.presets.serving.answer import Answer
from tapster.presets.serving.service import Service
from tapster.webui.chats import asking
from tapster.webui.chats.asking import Kind
from tapster.webui.chats.records import Figures, Line, Swipe
from tapster.webui.chats.store import ChatStore

log = logging.getLogger(__name__)

_SOURCE = "Chat page"
# Until some model has told its own.
_LARGE_CONTEXT = 2**17


@dataclass
class Run:
    kind: Kind
    # Where the text goes. A new message has no id until its first token.
    line_id: int | None = None
    number: int = 0
    swipe: Swipe = field(default_factory=lambda: Swipe(""))
    began: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    progress: Progress | None = None
    answer: Answer | None = None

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
        self.run: Run | None = None
        self.ended: Run | None = None
        self.error = ""
        self._replying: asyncio.Task[None] | None = None
        self._drafting: asyncio.Task[None] | None = None
        self._draft: str | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.watchers or self.run or (self._drafting and not self._drafting.done()))

    def announce(self, *line_ids: int) -> None:
        for watcher in self.watchers:
            watcher.lines.update(line_ids)
            watcher.woken.set()

    def require_free(self, line_id: int | None = None) -> None:
        if self.run and line_id in (None, self.run.line_id):
            raise Refused(409, "A reply is still being written. Wait for it, or press Stop.")

    def send(self, text: str) -> None:
        self.require_free()
        if text:
            self.announce(self._store.append(self.chat_id, Line("user", (Swipe(text),))))
        self.begin("reply")

    def begin(self, kind: Kind) -> None:
        self.require_free()
        run = Run(kind)
        if kind in ("swipe", "regenerate", "continue"):
            last = next(iter(self._store.lines(self.chat_id, 1)), None)
            if last is None or last.role != "assistant" or last.is_hidden:
                run.kind = "reply"
            else:
                run.line_id = last.id
                run.number = len(last.swipes) if kind == "swipe" else last.chosen
                run.swipe = last.swipe if kind == "continue" else run.swipe
        self.run, self.ended, self.error, self._draft = run, None, "", None
        self._replying = asyncio.create_task(self._reply(run))
        self._replying.add_done_callback(lambda _: self._end(run))
        self.announce()

    def stop(self) -> None:
        if self.run and self.run.answer:
            self.run.answer.cancel()
        elif self._replying:
            self._replying.cancel()

    async def close(self) -> None:
        tasks = [task for task in (self._replying, self._drafting) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, kind: Kind, draft: str | None = None) -> Answer:
        chat, models = self._store.chat(self.chat_id), self._service.models
        context = max(slot.info.context if slot.info else _LARGE_CONTEXT for slot in models.slots)
        lines: Iterator[Line] = islice(
            self._store.backwards(chat.id), kind in ("swipe", "regenerate"), None
        )
        if draft is not None:
            # Counted as the sent message will be, so that both prompts begin alike.
            lines = chain([Line("user", (Swipe(draft),), position=-1)], lines)
        messages = asking.recent_messages(lines, context)
        request, direction = asking.build(
            chat, messages, kind, self._store.settings(), is_draft=draft is not None
        )
        return await self._service.start([request], _SOURCE, direction=direction)

    async def _reply(self, run: Run) -> None:
        try:
            await self._service.models.started.wait()
            run.answer = answer = await self._ask(run.kind)
            self.announce()
            while item := await answer.next_event():
                self._take(run, item[1])
        except TapsterError as error:
            self.error = str(error)
        except Exception:
            log.exception("A reply on the chat page failed.")
            self.error = OWN_FAULT
        finally:
            if run.answer:
                run.answer.cancel()

    def _end(self, run: Run) -> None:
        self.run, self.ended = None, replace(run, answer=None)
        self.announce(*filter(None, [run.line_id]))

    def _take(self, run: Run, event: Event) -> None:
        if isinstance(event, Progress):
            run.progress = event
        elif isinstance(event, Text) and event.text:
            field = "reasoning" if event.is_reasoning else "text"
            run.swipe = replace(
                run.swipe, figures=None, **{field: getattr(run.swipe, field) + event.text}
            )
            self._save(run)
        elif isinstance(event, Done) and run.is_writing:
            run.swipe = replace(run.swipe, figures=Figures.of(event, run.first_token_seconds))
            self._save(run)
        elif isinstance(event, Done) and event.finish != "cancelled":
            self.error = "The model ended its turn without writing anything. Try again."
        self.announce()

    def _save(self, run: Run) -> None:
        """Before it is shown, so that whatever was seen survives a crash."""
        assert run.answer
        is_first, reply = not run.is_writing, run.answer.replies[0]
        run.first_token_seconds = (reply.first_token_at or time.perf_counter()) - run.began
        if run.kind == "impersonate":
            return
        if run.line_id is None:
            run.line_id = self._store.append(self.chat_id, Line("assistant", (run.swipe,)))
        else:
            self._store.choose(self.chat_id, run.line_id, run.number, run.swipe)
        if is_first:
            lore = [
                (entry.comment or ", ".join(entry.keys), entry.content)
                for entry in reply.prepared.lore
            ]
            self._store.save_inspection(run.line_id, run.number, reply.generation.prompt_text, lore)
            self.announce(run.line_id)

    def prefill(self, draft: str) -> None:
        """Evaluates the chat with this draft, once the last draft is through."""
        self._draft = draft
        if not self._drafting or self._drafting.done():
            self._drafting = asyncio.create_task(self._prefill())

    async def _prefill(self) -> None:
        await self._service.models.started.wait()
        while self._draft is not None and not self.run:
            draft, self._draft = self._draft, None
            # Whatever is wrong will be shown when the message is sent.
            with suppress(TapsterError):
                answer = await self._ask("reply", draft)
                try:
                    await asyncio.shield(answer.task)
                finally:
                    answer.cancel()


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
