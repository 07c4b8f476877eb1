"""Finds a running reply again, for Kobold's abort and polling. Any dialect's reply can be found."""

from collections import deque
from dataclasses import dataclass

from starlette.requests import Request as HttpRequest

from tapster.native.request import Request
from tapster.presets.fields import forms
from tapster.presets.fields.aliases import optional
from tapster.presets.fields.forms import Json
from tapster.proxy.service import Reply, Service

_FINISHED_KEPT = 64


@dataclass(eq=False)
class _Call:
    caller: str
    genkey: str
    reply: Reply | None = None
    aborted: bool = False
    # Takes the reply's place once it has ended, since a reply holds megabytes.
    final_text: str = ""

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else self.final_text


class Calls:
    def __init__(self, service: Service, owner: str) -> None:
        self.service = service
        self.owner = owner
        self._open: list[_Call] = []
        self._finished: deque[_Call] = deque(maxlen=_FINISHED_KEPT)

    async def start(self, http: HttpRequest, body: Json, request: Request) -> Reply:
        self._sweep()
        # Listed before it starts, or an abort could slip through while the prompt is prepared.
        call = _Call(_caller(http), _genkey(body))
        self._open.append(call)
        try:
            call.reply = await self.service.start(request)
        except BaseException:
            self._open.remove(call)
            raise
        if call.aborted:
            call.reply.cancel()
        return call.reply

    def abort(self, http: HttpRequest, body: Json) -> bool:
        calls = self._matching(http, body, self._sweep())
        # With no genkey and several requests, nothing says which one is meant.
        if not calls or (len(calls) > 1 and not _genkey(body)):
            return False
        for call in calls:
            call.aborted = True
            if call.reply:
                call.reply.cancel()
        return True

    def text_so_far(self, http: HttpRequest, body: Json) -> str:
        running = self._matching(http, body, self._sweep())
        if len(running) > 1 and not _genkey(body):
            return ""
        calls = running or self._matching(http, body, list(self._finished))
        return calls[-1].text if calls else ""

    def _sweep(self) -> list[_Call]:
        for call in [c for c in self._open if c.reply and c.reply not in self.service.active]:
            self._open.remove(call)
            self._finished.append(_Call(call.caller, call.genkey, final_text=call.text))
        return self._open

    @staticmethod
    def _matching(http: HttpRequest, body: Json, calls: list[_Call]) -> list[_Call]:
        if genkey := _genkey(body):
            return [call for call in calls if call.genkey == genkey]
        return [call for call in calls if call.caller == _caller(http)]


def _caller(http: HttpRequest) -> str:
    return http.client.host if http.client else ""


def _genkey(body: Json) -> str:
    return optional(body, "genkey", forms.text, "")
