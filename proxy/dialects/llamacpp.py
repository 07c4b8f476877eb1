"""llama.cpp server's own API."""

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.native.request import GenerationSettings, Sampling
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import optional
from tapster.proxy.dialects.dialect import LLAMA_DEFAULTS
from tapster.proxy.dialects.llamacpp_shapes import DIALECT, LlamaCppEncoder, generation_settings
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.openai_shapes import FINGERPRINT
from tapster.proxy.dialects.pictures import MEDIA_MARKER
from tapster.proxy.dialects.reading import read_chat, read_without_echo
from tapster.proxy.http.body import read_body
from tapster.proxy.http.delivery import Delivery
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.service import Service


def _piece(raw: bytes) -> str | list[int]:
    text = raw.decode(errors="replace")
    return text if text.encode() == raw else list(raw)


class LlamaCppApi:
    dialect = DIALECT

    def __init__(self, service: Service, requests: OpenRequests) -> None:
        self._service, self._requests = service, requests
        self.routes = [
            Route("/health", self._health),
            Route("/props", self._props),
            Route("/slots", self._slots),
            Route("/lora-adapters", self._adapters, methods=["GET", "POST"]),
            Route("/completion", self._complete, methods=["POST"]),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            Route("/apply-template", self._apply_template, methods=["POST"]),
        ]

    async def _health(self, _: HttpRequest) -> Response:
        self._service.models.require_usable()
        return JSONResponse({"status": "ok"})

    async def _props(self, _: HttpRequest) -> Response:
        model = await self._service.models.latest_loaded()
        info = model.info
        defaults = generation_settings(GenerationSettings(sampling=Sampling(**LLAMA_DEFAULTS)))
        return JSONResponse({
            "default_generation_settings": {"n_ctx": info.context, "params": defaults},
            "build_info": FINGERPRINT,
            "total_slots": info.parallel,
            "model_alias": info.name,
            "model_path": info.name,
            "chat_template": model.template_source,
            "bos_token": info.bos,
            "eos_token": info.eos,
            "modalities": {"vision": info.sees_pictures, "audio": False},
            "media_marker": MEDIA_MARKER,
        })  # fmt: skip

    async def _slots(self, _: HttpRequest) -> Response:
        """Requests share one pool, so a slot is only a place among those that run at once."""
        info, writing = (await self._service.models.latest_loaded()).info, self._service.writing
        return JSONResponse(
            [
                {"id": number, "n_ctx": info.context, "is_processing": number < writing}
                for number in range(info.parallel)
            ]
        )

    async def _adapters(self, http: HttpRequest) -> Response:
        if http.method == "POST":
            raise HttpError(
                501, "Tapster has no scales to set for everyone. Send lora in a request."
            )
        adapters = (await self._service.models.latest_loaded()).info.adapters
        return JSONResponse(
            [
                {"id": number, "name": name, "path": name, "scale": scale}
                for number, (name, scale) in enumerate(adapters)
            ]
        )

    async def _complete(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        batch = read_without_echo(body, DIALECT, self._requests.owner(http))
        stream, encoder = (
            optional(body, "stream", forms.switch, False),
            LlamaCppEncoder(body, batch),
        )
        completion = await self._requests.start(http, body, batch)
        encoder.attach(completion)
        return Delivery(completion, DIALECT, encoder, stream=stream)

    async def _tokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        async with self._service.models.using(optional(body, "model", forms.text, "")) as model:
            tokens = await model.backend.tokenize(
                optional(body, "content", forms.text, ""),
                add_bos=optional(body, "add_special", forms.switch, False),
                parse_special=optional(body, "parse_special", forms.switch, True),
            )
            if not optional(body, "with_pieces", forms.switch, False):
                return JSONResponse({"tokens": tokens})
            pairs = zip(tokens, await model.backend.pieces(tokens), strict=True)
        return JSONResponse({"tokens": [{"id": id_, "piece": _piece(raw)} for id_, raw in pairs]})

    async def _detokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        tokens: list[int] = optional(body, "tokens", forms.token_ids, [])
        async with self._service.models.using(optional(body, "model", forms.text, "")) as model:
            return JSONResponse({"content": await model.backend.detokenize(tokens)})

    async def _apply_template(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        batch = read_chat(body, DIALECT, self._requests.owner(http))
        return JSONResponse({"prompt": await self._service.apply_template(batch.requests[0])})
