"""llama.cpp server's own API."""

from dataclasses import dataclass

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.native.events import Done, Event, Progress, Text
from tapster.native.request import GenerationSettings, Sampling
from tapster.presets.replies.reader import joined
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import ALIASES, optional, required
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import chats, figures
from tapster.proxy.dialects.dialect import LLAMA_DEFAULTS, Dialect
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.reading import read_request
from tapster.proxy.http.body import read_body
from tapster.proxy.http.delivery import Delivery
from tapster.proxy.http.errors import Problem
from tapster.proxy.serving.encoding import Outcome
from tapster.proxy.serving.service import Service

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit", "cancelled": "none"}


def _error_body(problem: Problem) -> Json:
    error = {"code": problem.status, "message": problem.message, "type": problem.type}
    if overflow := problem.overflow:
        error["type"] = "exceed_context_size_error"
        error |= {"n_prompt_tokens": overflow.tokens, "n_ctx": overflow.context}
    return {"error": error}


DIALECT = Dialect(
    own_names=("n_predict", "n_probs"),
    defaults=LLAMA_DEFAULTS,
    error_body=_error_body,
    zero_range_is_off=True,
)


def _settings(request: GenerationSettings) -> Json:
    """The settings in force, under llama.cpp's names, which each come first in the table."""
    values = request.sampling.model_dump(exclude={"logit_bias"})
    named = {next(iter(ALIASES[name])): value for name, value in values.items()}
    named |= {"n_predict": request.max_tokens, "stop": request.stop}
    return {name: -1 if value is None else value for name, value in named.items()}


@dataclass(frozen=True)
class _Encoder:
    request: GenerationSettings
    model: str
    prompt: object
    with_progress: bool
    with_tokens: bool

    def _content(self, text: Text, *, with_tokens: bool) -> Json:
        tokens = [token.id for token in text.tokens] if with_tokens else []
        content = {"index": 0, "content": text.text, "tokens": tokens, "stop": False}
        if self.request.logprobs is not None and text.tokens:
            content["completion_probabilities"] = figures.probabilities(text.tokens)
        return content

    def chunks(self, index: int, event: Event) -> list[Json]:
        match event:
            case Text():
                return [self._content(event, with_tokens=True)]
            case Done():
                return [self.whole([Outcome(event)])]
            case Progress(total, cached, processed, seconds) if self.with_progress:
                progress = {"total": total, "cache": cached, "processed": processed}
                progress["time_ms"] = round(1000 * seconds)
                return [
                    self._content(Text("", ()), with_tokens=False) | {"prompt_progress": progress}
                ]
        return []

    def whole(self, outcomes: list[Outcome]) -> Json:
        done = outcomes[0].done
        return {
            **self._content(joined(outcomes[0].parts), with_tokens=self.with_tokens),
            "stop": True,
            "model": self.model,
            "prompt": self.prompt,
            "generation_settings": _settings(self.request) | {"seed": done.seed},
            "stop_type": _STOP_TYPES[done.finish],
            "stopping_word": done.stop_string,
            "tokens_evaluated": done.usage.prompt_tokens,
            "tokens_predicted": done.usage.reply_tokens,
            "tokens_cached": done.usage.cached_tokens,
            **figures.report(done),
        }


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
            Route("/completion", self._complete, methods=["POST"]),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            Route("/apply-template", self._apply_template, methods=["POST"]),
        ]

    async def _health(self, _: HttpRequest) -> Response:
        self._service.require_loaded()
        return JSONResponse({"status": "ok"})

    async def _props(self, _: HttpRequest) -> Response:
        model = await self._service.latest_model()
        info = model.info
        defaults = _settings(GenerationSettings(sampling=Sampling(**LLAMA_DEFAULTS)))
        return JSONResponse({
            "default_generation_settings": {"n_ctx": info.context, "params": defaults},
            "total_slots": info.parallel,
            "model_alias": info.name,
            "model_path": info.name,
            "chat_template": model.template_source,
            "bos_token": info.bos,
            "eos_token": info.eos,
            "modalities": {"vision": False, "audio": False},
        })  # fmt: skip

    async def _complete(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        batch = read_request(body, DIALECT, self._requests.owner(http))
        stream, progress, tokens = (
            optional(body, name, forms.switch, False)
            for name in ("stream", "return_progress", "return_tokens")
        )
        completion = await self._requests.start(http, body, batch)
        encoder = _Encoder(
            completion.replies[0].request, completion.model, body["prompt"], progress, tokens
        )
        return Delivery(completion, DIALECT, encoder, stream=stream)

    async def _tokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        async with self._service.model(optional(body, "model", forms.text, "")) as model:
            tokens = await model.tokenize(
                optional(body, "content", forms.text, ""),
                add_bos=optional(body, "add_special", forms.switch, False),
                parse_special=optional(body, "parse_special", forms.switch, True),
            )
            if not optional(body, "with_pieces", forms.switch, False):
                return JSONResponse({"tokens": tokens})
            pairs = zip(tokens, await model.pieces(tokens), strict=True)
        return JSONResponse({"tokens": [{"id": id_, "piece": _piece(raw)} for id_, raw in pairs]})

    async def _detokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        tokens: list[int] = optional(body, "tokens", forms.token_ids, [])
        async with self._service.model(optional(body, "model", forms.text, "")) as model:
            return JSONResponse({"content": await model.detokenize(tokens)})

    async def _apply_template(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        messages = required(body, "messages", chats.messages)
        tools = chats.read_tools(body).tools
        variables: Json = optional(body, "chat_template_kwargs", forms.table, {})
        async with self._service.model(optional(body, "model", forms.text, "")) as model:
            prompt = await model.apply_template(messages, variables, tools)
        return JSONResponse({"prompt": prompt})
