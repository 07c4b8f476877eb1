"""Starts a caller's replies, and finds them again for Kobold's abort and polling."""

from collections import deque
from dataclasses import dataclass, replace

from starlette.requests import Request as HttpRequest

from tapster.native.events import Text
from tapster.native.request import Constraint
from tapster.native.warn_once import warn_once
from tapster.presets.request import Request
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import optional
from tapster.presets.settings.forms import Json
from tapster.proxy.http.delivery import unless_gone
from tapster.proxy.http.keys import Keys
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.completion import Completion
from tapster.proxy.serving.service import Service

_FINISHED_KEPT = 64
_THIS_MACHINE = ("", "127.0.0.1", "::1", "::ffff:127.0.0.1")
_NOTHING = Text("", ())


@dataclass(eq=False)
class _OpenRequest:
    owner: str
    address: str
    genkey: str
    # Whether it came through Kobold's API, or asked for a genkey and so expects to be polled.
    is_polled: bool
    completion: Completion | None = None
    aborted: bool = False
    constraint: Constraint | None = None
    # Takes the completion's place once it has ended, since a completion holds its prompts.
    final: Text = _NOTHING

    @property
    def has_finished(self) -> bool:
        return self.completion is not None and self.completion.finished.is_set()

    @property
    def written(self) -> Text:
        return self.completion.replies[0].written if self.completion else self.final


class OpenRequests:
    def __init__(self, service: Service, keys: Keys) -> None:
        self._service = service
        self._keys = keys
        self._open: list[_OpenRequest] = []
        self._finished: deque[_OpenRequest] = deque(maxlen=_FINISHED_KEPT)

    def owner(self, http: HttpRequest) -> str:
        """With no key, an address stands for one. All of this machine's own count as the same."""
        if self._keys.are_required:
            return self._keys.owner(http.headers) or ""
        # A tunnel or a reverse proxy adds its caller's address at the end.
        relayed = ",".join(http.headers.getlist("x-forwarded-for")).rpartition(",")[2].strip()
        address = http.client.host if http.client else ""
        own = "" if address in _THIS_MACHINE else f"address/{address}"
        return f"{own}/for/{relayed}" if relayed else own

    async def start(self, http: HttpRequest, body: Json, batch: Batch) -> Completion:
        self._set_finished_aside()
        # Listed before it starts, or an abort could slip through while the prompt is prepared.
        request = self._identify(http, body)
        if optional(body, "grammar_retain_state", forms.switch, False):
            batch = replace(batch, requests=list(map(self._resumed, batch.requests)))
        request.constraint = batch.requests[0].constraint
        self._open.append(request)
        try:
            request.completion = completion = await self._complete_unless_gone(http, batch)
        except BaseException:
            self._open.remove(request)
            raise
        if request.aborted:
            completion.cancel()
        return completion

    def _resumed(self, request: Request) -> Request:
        """Goes on in the grammar from where the reply stands that the prompt ends with."""
        constraint, prompt = request.constraint, "".join(map(str, request.prompt[-1:]))
        if constraint is None:
            return request
        replies = [
            earlier.constraint.begun + earlier.written.text
            for earlier in self._finished
            if earlier.owner == request.owner
            and earlier.constraint
            and earlier.constraint.source == constraint.source
        ]
        begun = max((_kept_start(reply, prompt) for reply in replies), key=len, default="")
        if not begun:
            warn_once(
                "grammar_retain_state found no reply to go on with, so the grammar starts anew."
            )
        return replace(request, constraint=constraint.model_copy(update={"begun": begun}))

    async def _complete_unless_gone(self, http: HttpRequest, batch: Batch) -> Completion:
        # Loading a model takes long, and a remote server may send nothing until its first token.
        starting = self._service.complete(batch, http.scope["route"].path)
        return await unless_gone(starting, http.receive)

    def _set_finished_aside(self) -> None:
        for request in [request for request in self._open if request.has_finished]:
            self._open.remove(request)
            request.final, request.completion = request.written, None
            self._finished.append(request)

    def abort(self, http: HttpRequest, body: Json) -> bool:
        self._set_finished_aside()
        asker = self._identify(http, body)
        requests = _matching(asker, self._open)
        # With no genkey and several requests, nothing says which one is meant.
        if not requests or (len(requests) > 1 and not asker.genkey):
            return False
        for request in requests:
            request.aborted = True
            if request.completion:
                request.completion.cancel()
        return True

    def written_so_far(self, http: HttpRequest, body: Json) -> Text:
        self._set_finished_aside()
        asker = self._identify(http, body)
        running = [request for request in _matching(asker, self._open) if request.is_polled]
        if len(running) > 1 and not asker.genkey:
            return _NOTHING
        requests = running or _matching(asker, [r for r in self._finished if r.is_polled])
        return requests[-1].written if requests else _NOTHING

    def _identify(self, http: HttpRequest, body: Json) -> _OpenRequest:
        address = http.client.host if http.client else ""
        genkey = optional(body, "genkey", forms.text, "")
        is_polled = bool(genkey) or http.scope["route"].path.startswith("/api/")
        return _OpenRequest(self.owner(http), address, genkey, is_polled)


def _kept_start(reply: str, prompt: str) -> str:
    """The longest start of a reply that ends the prompt. Frontends trim a reply at both ends."""
    spaces = len(reply) - len(reply.lstrip())
    ends = (end for end in range(len(reply), spaces, -1) if reply[end - 1] == prompt[-1:])
    return next((reply[:end] for end in ends if prompt.endswith(reply[spaces:end])), "")


def _matching(asker: _OpenRequest, requests: list[_OpenRequest]) -> list[_OpenRequest]:
    own = [request for request in requests if request.owner == asker.owner]
    if asker.genkey:
        return [request for request in own if request.genkey == asker.genkey]
    return [request for request in own if request.address == asker.address]
