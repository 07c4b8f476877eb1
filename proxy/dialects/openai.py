"""OpenAI's routes, and llama-cpp-python's additions to them."""

import asyncio
import time
from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.presets.fields import forms
from tapster.presets.fields.aliases import optional, required
from tapster.presets.fields.forms import Json
from tapster.presets.selection import MODEL_PREFIX
from tapster.presets.serving.slot import Slot
from tapster.proxy.body import read_body
from tapster.proxy.delivery import Delivery
from tapster.proxy.dialects import openai_calls
from tapster.proxy.dialects.calls import Calls
from tapster.proxy.dialects.openai_shapes import DIALECT


class OpenAiApi:
    dialect = DIALECT

    def __init__(self, calls: Calls) -> None:
        self._calls, self._models = calls, calls.service.models
        self._created = int(time.time())
        text, chat = (partial(self._complete, chat=chat) for chat in (False, True))
        self.routes = [
            Route("/v1/models", self._list),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", text, methods=["POST"]),
            Route("/v1/engines/{engine}/completions", text, methods=["POST"]),
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/extras/tokenize", partial(self._tokenize, count=False), methods=["POST"]),
            Route("/extras/tokenize/count", partial(self._tokenize, count=True), methods=["POST"]),
            Route("/extras/detokenize", self._detokenize, methods=["POST"]),
        ]

    def _description(self, slot: Slot) -> Json:
        self._models.require_started()
        described = {"id": slot.name, "object": "model", "created": self._created}
        context = {"context_length": slot.info.context} if slot.info else {}
        return described | {"owned_by": "tapster"} | context

    async def _list(self, _: HttpRequest) -> Response:
        models = list(map(self._description, self._models.slots))
        cast = await asyncio.to_thread(self._calls.service.library.cast)
        characters = [models[0] | {"id": MODEL_PREFIX + stem} for stem in sorted(cast)]
        return JSONResponse({"object": "list", "data": [*models, *characters]})

    async def _model(self, http: HttpRequest) -> Response:
        slot = self._models.find(http.path_params["name"]) or self._models.slots[0]
        return JSONResponse(self._description(slot))

    async def _complete(self, http: HttpRequest, *, chat: bool) -> Response:
        body = {"model": http.path_params.get("engine", ""), **await read_body(http)}
        stream = optional(body, "stream", forms.switch, False)
        start, owner = partial(self._calls.start, http, body), self._calls.owner(http)
        answer, encoder = await openai_calls.begin(
            self._calls.service, body, owner, start, chat=chat
        )
        return Delivery(answer, DIALECT, encoder, stream=stream)

    async def _tokenize(self, http: HttpRequest, *, count: bool) -> Response:
        body = await read_body(http)
        text = required(body, "input", forms.text)
        async with self._models.borrowed(optional(body, "model", forms.text, "")) as prompter:
            if count:
                return JSONResponse(
                    {"count": await prompter.backend.count_tokens(text, add_bos=True)}
                )
            return JSONResponse({"tokens": await prompter.backend.tokenize(text, add_bos=True)})

    async def _detokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        tokens = required(body, "tokens", forms.token_ids)
        async with self._models.borrowed(optional(body, "model", forms.text, "")) as prompter:
            text, bos = await prompter.backend.detokenize(tokens), prompter.backend.info.bos
        return JSONResponse({"text": text.removeprefix(bos)})
