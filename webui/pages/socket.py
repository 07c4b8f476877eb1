"""A chat's websocket: changes go out as fragments, and the draft comes in."""

import asyncio
import json
from contextlib import suppress

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from tapster.native.errors import TapsterError
from tapster.webui.chats.room import Room, Watcher
from tapster.webui.pages.view import View, Views
from tapster.webui.posted import tidy
from tapster.webui.rendering import render

# Tokens that come faster than this are shown together.
_FRAME_SECONDS = 0.04
# Nothing announces how far a model has loaded.
_LOADING_POLL_SECONDS = 0.25
_POLICY_VIOLATION = 1008


def socket_route(views: Views) -> WebSocketRoute:
    async def endpoint(socket: WebSocket) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect):
            try:
                await _serve(socket, views)
            except TapsterError as error:
                await socket.send_text(render("alert", message=str(error)))
                await socket.close(_POLICY_VIOLATION)

    return WebSocketRoute("/ui/chats/{chat}/socket", endpoint)


async def _serve(socket: WebSocket, views: Views) -> None:
    view, watcher = views.of(socket.path_params["chat"]), Watcher()
    view.room.watchers.add(watcher)
    view.room.warm_cache("")
    tasks = [
        asyncio.create_task(work)
        for work in (_listen(socket, view.room), _tell(socket, view, watcher))
    ]
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()
    finally:
        view.room.watchers.discard(watcher)
        for task in tasks:
            task.cancel()


async def _listen(socket: WebSocket, room: Room) -> None:
    while (message := await socket.receive())["type"] != "websocket.disconnect":
        # A draft is only a hint. Sending it reports what is wrong with it.
        with suppress(ValueError, RecursionError, TapsterError):
            match json.loads(message.get("text") or ""):
                case {"text": str(draft)}:
                    room.warm_cache(tidy(draft))


async def _tell(socket: WebSocket, view: View, watcher: Watcher) -> None:
    store, chat_id = view.store, view.chat.id
    latest = view.page_of_lines()
    newest = max((line.id for line in latest["lines"]), default=0)
    # A page that has missed a change gets its latest messages anew.
    is_stale = socket.query_params.get("seen") != str(store.chat(chat_id).updated)
    fragments = [render("log", view=view, **latest)] if is_stale else []
    # A reply's last state comes with no change to the chat.
    watcher.lines.update(line.id for line in latest["lines"][-1:])
    sent = ""
    while True:
        watcher.woken.clear()
        store.chat(chat_id)
        changed, watcher.lines = sorted(watcher.lines), set()
        for line_id in changed:
            line = store.line(chat_id, line_id)
            if line or line_id <= newest:
                fragments.append(
                    render("change", view=view, line_id=line_id, line=line, is_new=line_id > newest)
                )
                newest = max(newest, line_id)
        if (live := render("live", view=view)) != sent:
            fragments.append(sent := live)
        if fragments:
            await socket.send_text("".join(fragments))
            fragments = []
        activity = view.activity
        if view.room.reply and view.room.reply.is_writing:
            await asyncio.sleep(_FRAME_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOADING_POLL_SECONDS if activity else None):
                await watcher.woken.wait()
