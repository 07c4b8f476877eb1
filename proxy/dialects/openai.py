"""OpenAI's routes, and llama-cpp-python's additions to them."""

import asyncio
import time
from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.presets.building.recognition import KOBOLD_PREFIX, MODEL_PREFIX
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import optional, required
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import openai_calls
from tapster.proxy.dialects.llamacpp_shapes import BothShapes, LlamaCppEncoder
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.openai_shapes import DIALECT
from tapster.proxy.dialects.reading import read_chat
from tapster.proxy.http.body import read_body
from tapster.proxy.http.delivery import Delivery
from tapster.proxy.models.configured import ConfiguredModel
from tapster.proxy.serving.service import Service


class OpenAiApi:
    dialect = DIALECT

    def __init__(self, service: Service, requests: OpenRequests) -> None:
        self._service, self._requests = service, requests
        self._created = int(time.time())
        text, chat = (partial(self._complete, chat=chat) for chat in (False, True))
        self.routes = [
            Route("/v1/models", self._list),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", text, methods=["POST"]),
            Route("/completions", self._complete_in_both_shapes, methods=["POST"]),
            Route("/v1/engines/{engine}/completions", text, methods=["POST"]),
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/chat/completions/input_tokens", self._count_chat, methods=["POST"]),
            Route("/extras/tokenize", partial(self._tokenize, count=False), methods=["POST"]),
            Route("/extras/tokenize/count", partial(self._tokenize, count=True), methods=["POST"]),
            Route("/extras/detokenize", self._detokenize, methods=["POST"]),
        ]

    def _description(self, state: ConfiguredModel) -> Json:
        self._service.models.require_started()
        described = {"id": state.name, "object": "model", "created": self._created}
        context = {"context_length": state.context} if state.context else {}
        return described | {"owned_by": "tapster"} | context

    async def _list(self, _: HttpRequest) -> Response:
        return JSONResponse({"object": "list", "data": await self.offered()})

    async def offered(self) -> list[Json]:
        self._service.models.require_started()
        if not (states := self._service.models.configured):
            return []
        models = list(map(self._description, states))
        usual = self._description(self._service.models.usual or states[0])
        models += [
            self._description(state) | {"id": KOBOLD_PREFIX + state.name}
            for state in states
            if state.may_reason and state.context and not state.name.startswith(KOBOLD_PREFIX)
        ]
        stems = await asyncio.to_thread(self._service.library.selectable_characters)
        characters = [usual | {"id": MODEL_PREFIX + stem} for stem in sorted(stems)]
        # SillyTavern sorts the list and picks the first, which should be whichever is loaded.
        return [*models, *characters, usual | {"id": "auto"}]

    async def _model(self, http: HttpRequest) -> Response:
        return JSONResponse(self._description(self._service.models.named(http.path_params["name"])))

    async def _complete(self, http: HttpRequest, *, chat: bool) -> Response:
        body = {"model": http.path_params.get("engine", ""), **await read_body(http)}
        stream = optional(body, "stream", forms.switch, False)
        batch, encoder = await openai_calls.read_call(
            body, self._requests.owner(http), self._service, chat=chat
        )
        completion = await self._requests.start(http, body, batch)
        encoder.attach(completion)
        return Delivery(completion, DIALECT, encoder, stream=stream)

    async def _complete_in_both_shapes(self, http: HttpRequest) -> Response:
        body, owner = await read_body(http), self._requests.owner(http)
        stream = optional(body, "stream", forms.switch, False)
        batch, openai = await openai_calls.read_call(body, owner, self._service, chat=False)
        encoder = BothShapes(openai, LlamaCppEncoder(body, batch))
        completion = await self._requests.start(http, body, batch)
        encoder.attach(completion)
        return Delivery(completion, DIALECT, encoder, stream=stream)

    async def _count_chat(self, http: HttpRequest) -> Response:
        batch = read_chat(await read_body(http), DIALECT, self._requests.owner(http))
        return JSONResponse({"input_tokens": await self._service.count_chat(batch.requests[0])})

    async def _tokenize(self, http: HttpRequest, *, count: bool) -> Response:
        body = await read_body(http)
        text = required(body, "input", forms.text)
        async with self._service.models.using(optional(body, "model", forms.text, "")) as model:
            if count:
                return JSONResponse({"count": await model.backend.count_tokens(text, add_bos=True)})
            return JSONResponse({"tokens": await model.backend.tokenize(text, add_bos=True)})

    async def _detokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        tokens = required(body, "tokens", forms.token_ids)
        async with self._service.models.using(optional(body, "model", forms.text, "")) as model:
            text, bos = await model.backend.detokenize(tokens), model.info.bos
        return JSONResponse({"text": text.removeprefix(bos)})
