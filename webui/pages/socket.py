"""A chat's websocket: changes go out as fragments, and the draft comes in."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.concurrency import run_in_threadpool
from starlette.routing import BaseRoute, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from tapster.native.errors import TapsterError
from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.records import Line
from tapster.webui.chats.room import Room, Watcher
from tapster.webui.chats.store import NoSuchChat
from tapster.webui.pages.base import Pages
from tapster.webui.pages.view import View
from tapster.webui.posted import tidy
from tapster.webui.rendering import render

# Nothing announces how far a model has loaded.
_LOADING_POLL_SECONDS = 0.25
_POLICY_VIOLATION = 1008


class _Screen:
    """What one page shows, and the fragments that bring it up to date. Used in a thread."""

    def __init__(self, seen: str) -> None:
        self._seen = seen
        self._newest: int | None = None
        self._live = self._frame = self._gauge = ""

    def fragments(self, view: View, changed: set[int], *, is_new_cast: bool) -> str:
        fragments = []
        if self._newest is None:
            shown = view.latest()
            ids = [line.id for line in shown if isinstance(line, Line)]
            self._newest = max(ids, default=0)
            # A page that has missed a change gets its latest messages anew.
            if self._seen != str(view.store.chat(view.chat.id).updated):
                fragments.append(render("log", view=view, shown=shown))
            # A reply's last state comes with no change to the chat.
            changed = changed | set(ids[-1:])
        if is_new_cast and (frame := render("chat_changed", view=view)) != self._frame:
            self._frame = frame
            fragments.append(frame)
        for line_id in sorted(changed):
            line, is_new = view.store.lines.find(view.chat.id, line_id), line_id > self._newest
            if line or not is_new:
                change = render("change", view=view, line_id=line_id, line=line, is_new=is_new)
                fragments.append(change)
                self._newest = max(self._newest, line_id)
        if not view.reply and (gauge := render("gauge", view=view)) != self._gauge:
            self._gauge = gauge
            fragments.append(gauge)
        if (live := render("live", view=view)) != self._live:
            self._live = live
            fragments.append(live)
        return "".join(fragments)


class SocketPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [WebSocketRoute("/ui/chats/{chat}/socket", self._endpoint)]

    async def _endpoint(self, socket: WebSocket) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect):
            try:
                await self._serve(socket, await self.room(socket))
            except TapsterError as error:
                name = "deleted" if isinstance(error, NoSuchChat) else "alert"
                text = await run_in_threadpool(render, name, message=str(error))
                with _disconnecting_if_closed():
                    await socket.send_text(text)
                    await socket.close(_POLICY_VIOLATION)

    async def _serve(self, socket: WebSocket, room: Room) -> None:
        watcher = Watcher()
        room.watchers.add(watcher)
        room.warm_cache("")
        works = (_listen(socket, room), self._tell(socket, room, watcher))
        tasks = list(map(asyncio.create_task, works))
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            room.watchers.discard(watcher)
            for task in tasks:
                task.cancel()

    async def _tell(self, socket: WebSocket, room: Room, watcher: Watcher) -> None:
        screen, cast = _Screen(socket.query_params.get("seen", "")), None
        while True:
            watcher.woken.clear()
            if not self.controls.keys.opens_page(socket):
                raise HttpError(401, "You have signed out. Reload the page to sign in.")
            is_new_cast, watcher.chat = watcher.chat or cast is None, False
            if cast is None or is_new_cast:
                cast = await run_in_threadpool(room.cast)
            changed, watcher.lines = watcher.lines, set()
            view = View.of(room, cast, self.store, self.service)
            text = await run_in_threadpool(screen.fragments, view, changed, is_new_cast=is_new_cast)
            if text:
                with _disconnecting_if_closed():
                    await socket.send_text(text)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOADING_POLL_SECONDS if view.activity else None):
                    await watcher.woken.wait()


@contextmanager
def _disconnecting_if_closed() -> Iterator[None]:
    """uvicorn closes a socket itself after a bad frame or a lost ping, and then refuses a send."""
    try:
        yield
    except RuntimeError as error:
        raise WebSocketDisconnect from error


async def _listen(socket: WebSocket, room: Room) -> None:
    while (message := await socket.receive())["type"] != "websocket.disconnect":
        # A draft is only a hint. Sending it reports what is wrong with it.
        with suppress(ValueError, RecursionError, TapsterError):
            match json.loads(message.get("text") or ""):
                case {"text": str(draft)}:
                    room.warm_cache(tidy(draft))
