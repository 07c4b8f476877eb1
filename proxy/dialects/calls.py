"""Starts a caller's replies, and finds them again for Kobold's abort and polling."""

import asyncio
from collections import deque
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from tapster.presets.fields import forms
from tapster.presets.fields.aliases import optional
from tapster.presets.fields.forms import Json
from tapster.presets.serving.answer import Answer
from tapster.presets.serving.service import Service
from tapster.proxy.delivery import disconnect
from tapster.proxy.dialects.reading import Batch
from tapster.proxy.keys import Keys

_FINISHED_KEPT = 64


@dataclass(eq=False)
class _Call:
    owner: str
    address: str
    genkey: str
    answer: Answer | None = None
    aborted: bool = False
    # Takes the answer's place once it has ended, since an answer holds its prompts.
    final_text: str = ""

    @property
    def text(self) -> str:
        return self.answer.replies[0].text if self.answer else self.final_text


class Calls:
    def __init__(self, service: Service, keys: Keys) -> None:
        self.service = service
        self._keys = keys
        self._open: list[_Call] = []
        self._finished: deque[_Call] = deque(maxlen=_FINISHED_KEPT)

    def owner(self, http: HttpRequest) -> str:
        return self._keys.owner(http.headers) or ""

    async def start(self, http: HttpRequest, body: Json, batch: Batch) -> Answer:
        # Listed before it starts, or an abort could slip through while the prompt is prepared.
        call = self._call(http, body)
        self._open.append(call)
        # Loading a model takes long, and a remote server may send nothing until its first token.
        starting = asyncio.create_task(
            self.service.start(batch.requests, http.scope["route"].path, n=batch.n)
        )
        leaving = asyncio.create_task(disconnect(http.receive))
        leaving.add_done_callback(lambda _: starting.cancel())
        try:
            call.answer = answer = await starting
        except BaseException as error:
            self._open.remove(call)
            if leaving.done():
                raise ClientDisconnect from error
            raise
        finally:
            leaving.cancel()
        answer.task.add_done_callback(lambda _: self._close(call))
        if call.aborted:
            answer.cancel()
        return answer

    def _close(self, call: _Call) -> None:
        self._open.remove(call)
        call.final_text, call.answer = call.text, None
        self._finished.append(call)

    def abort(self, http: HttpRequest, body: Json) -> bool:
        asker = self._call(http, body)
        calls = _matching(asker, self._open)
        # With no genkey and several requests, nothing says which one is meant.
        if not calls or (len(calls) > 1 and not asker.genkey):
            return False
        for call in calls:
            call.aborted = True
            if call.answer:
                call.answer.cancel()
        return True

    def text_so_far(self, http: HttpRequest, body: Json) -> str:
        asker = self._call(http, body)
        running = _matching(asker, self._open)
        if len(running) > 1 and not asker.genkey:
            return ""
        calls = running or _matching(asker, list(self._finished))
        return calls[-1].text if calls else ""

    def _call(self, http: HttpRequest, body: Json) -> _Call:
        address = http.client.host if http.client else ""
        return _Call(self.owner(http), address, optional(body, "genkey", forms.text, ""))


def _matching(asker: _Call, calls: list[_Call]) -> list[_Call]:
    own = [call for call in calls if call.owner == asker.owner]
    if asker.genkey:
        return [call for call in own if call.genkey == asker.genkey]
    return [call for call in own if call.address == asker.address]
