"""What the templates are told of an open chat."""

from dataclasses import dataclass
from typing import Self

from tapster.proxy.serving.service import Service
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.lines import END
from tapster.webui.chats.records import Chat, Line
from tapster.webui.chats.replying import RunningReply
from tapster.webui.chats.room import Room
from tapster.webui.chats.store import ChatStore

LINES_SHOWN = 40


@dataclass(frozen=True)
class Activity:
    label: str
    is_wait: bool = True
    # None where nobody knows how far it is.
    share: float | None = None


@dataclass(frozen=True)
class Gap:
    """The positions of messages that are not shown yet."""

    first: int
    before: int


@dataclass(frozen=True)
class Gauge:
    model: str
    context: int
    # As of the last reply.
    tokens: int


def _activity(reply: RunningReply | None, service: Service) -> Activity | None:
    if reply is None or reply.completion is None:
        for model in service.models.configured:
            if model.is_loading:
                return Activity(model.progress.work, share=model.progress.share)
    if reply is None:
        return None
    if reply.shown or (reply.progress and reply.progress.processed >= reply.progress.total):
        is_thinking = reply.shown and not reply.shown.text
        doing = "thinking" if is_thinking else "writing"
        is_named = reply.speaker and reply.turn.action != "impersonate"
        return Activity(f"{reply.speaker} is {doing}" if is_named else doing.title(), is_wait=False)
    if progress := reply.progress:
        label = f"Reading the prompt: {progress.processed:,} of {progress.total:,} tokens"
        return Activity(label, share=progress.processed / max(1, progress.total))
    return Activity("Waiting for the model")


@dataclass(frozen=True)
class View:
    """Made on the event loop, and then read in a thread."""

    room: Room
    cast: Cast
    store: ChatStore
    reply: RunningReply | None
    ended: RunningReply | None
    activity: Activity | None
    service: Service

    @classmethod
    def of(cls, room: Room, cast: Cast, store: ChatStore, service: Service) -> Self:
        activity = _activity(room.reply, service)
        return cls(room, cast, store, room.reply, room.ended, activity, service)

    @property
    def chat(self) -> Chat:
        return self.cast.chat

    @property
    def url(self) -> str:
        return f"/ui/chats/{self.chat.id}"

    @property
    def waiting_pictures(self) -> tuple[int, ...]:
        return self.store.pictures.waiting(self.chat.id)

    @property
    def gauge(self) -> Gauge | None:
        """Of the model that would answer next."""
        models, host = self.service.models, self.cast.host
        name = self.chat.model or (host.file.model if host else "")
        if not (model := models.find(name) if name else models.usual):
            return None
        swipes = (line.swipe for line in self.store.lines.last(self.chat.id, 4))
        used = [s.figures.prompt_tokens + s.figures.reply_tokens for s in swipes if s.figures]
        return Gauge(model.name, model.context or 0, used[-1] if used else 0)

    def latest(self, before: int = END) -> list[Line | Gap]:
        lines = self.store.lines.last(self.chat.id, LINES_SHOWN + 1, before)
        if len(lines) <= LINES_SHOWN:
            return [*lines]
        return [Gap(0, lines[1].position), *lines[1:]]

    def within(self, gap: Gap) -> list[Line | Gap]:
        """A gap at the chat's start is filled from its end, and any other from its start."""
        if not gap.first:
            return self.latest(gap.before)
        lines = self.store.lines.first(self.chat.id, LINES_SHOWN + 1, gap.first - 1)
        lines = [line for line in lines if line.position < gap.before]
        if len(lines) <= LINES_SHOWN:
            return [*lines]
        return [*lines[:-1], Gap(lines[-1].position, gap.before)]

    def latest_and(self, line_id: int) -> list[Line | Gap]:
        """The latest messages, and those around this one."""
        latest, line = self.latest(), self.store.lines.find(self.chat.id, line_id)
        if not (line and isinstance(gap := latest[0], Gap) and line.position < gap.before):
            return latest
        after = Gap(line.position + 1, gap.before)
        return [*self.latest(after.first), *self.within(after), *latest[1:]]
