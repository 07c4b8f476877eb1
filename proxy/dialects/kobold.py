"""The KoboldAI and KoboldCpp API."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.native.errors import RequestError, Unavailable
from tapster.native.events import Done, Event, Text, Usage
from tapster.presets.replies.reader import joined
from tapster.presets.settings import forms, orders
from tapster.presets.settings.aliases import optional, required
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import figures
from tapster.proxy.dialects.dialect import Dialect
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.reading import read_without_echo
from tapster.proxy.http.body import read_body
from tapster.proxy.http.delivery import Delivery
from tapster.proxy.http.errors import Problem
from tapster.proxy.http.keys import Keys
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.encoding import Outcome
from tapster.proxy.serving.service import Service

DEFAULT_MAX_LENGTH = 512
# What KoboldCpp lists beside each token.
_ALTERNATIVES = 5
# Frontends switch features on by these. simple-proxy-for-tavern also needs the exact name.
_API_VERSION, _SERVER_NAME, _SERVER_VERSION = "1.2.5", "KoboldCpp", "1.104"
_ERROR_TYPES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    500: "server_error",
    501: "not_implemented",
    502: "server_error",
    503: "service_unavailable",
}
_STOP_REASONS = {"length": 0, "eos": 1, "stop": 2, "cancelled": 0, "calls": 1}


def _error_body(problem: Problem) -> Json:
    return {
        "detail": {"msg": problem.message, "type": _ERROR_TYPES.get(problem.status, "bad_input")}
    }


DIALECT = Dialect(
    own_names=(
        *("max_length", "max_context_length", "stop_sequence", "typical", "nsigma", "rep_pen"),
        *("rep_pen_range", "sampler_order", "sampler_seed", "ban_eos_token"),
        "use_default_badwordsids",
    ),
    defaults={
        "max_tokens": DEFAULT_MAX_LENGTH,
        "temperature": 0.75,
        "top_k": 100,
        "top_p": 0.92,
        "xtc_threshold": 0.2,
        "dry_breakers": (),
        "order": orders.kobold([]),
        "cut_overflow": True,
    },
    error_body=_error_body,
    zero_seed_is_random=True,
    event_name="message",
)


@dataclass(frozen=True)
class _Encoder:
    with_logprobs: bool
    model: str

    def _logprobs(self, text: Text) -> Json:
        return (
            {"logprobs": {"content": figures.probabilities(text.tokens)}}
            if self.with_logprobs
            else {}
        )

    def chunks(self, index: int, event: Event) -> list[Json]:
        if isinstance(event, Text):
            return [{"token": event.text, "finish_reason": None, **self._logprobs(event)}]
        if isinstance(event, Done):
            return [
                {
                    "token": "",
                    "finish_reason": figures.finish_reason(event),
                    "model": self.model,
                    **figures.report(event),
                }
            ]
        return []

    def whole(self, outcomes: list[Outcome]) -> Json:
        dones = [outcome.done for outcome in outcomes]
        return {
            "results": list(map(self._result, outcomes)),
            "model": self.model,
            **figures.report(figures.total(dones)),
        }

    def _result(self, outcome: Outcome) -> Json:
        reply, done = joined(outcome.parts), outcome.done
        result = {
            "text": reply.text,
            "finish_reason": figures.finish_reason(done),
            "prompt_tokens": done.usage.prompt_tokens,
            "completion_tokens": done.usage.reply_tokens,
        }
        return result | self._logprobs(reply)


def _fact(path: str, answer: Json) -> Route:
    async def endpoint(_: HttpRequest) -> Response:
        return JSONResponse(answer)

    return Route(path, endpoint)


async def _soft_prompt(http: HttpRequest) -> Response:
    """Horde bridges ask for it, and set it to none before a job."""
    if (await read_body(http)).get("value"):
        raise RequestError("Tapster does not support soft prompts", "value")
    return JSONResponse({"value": ""})


class KoboldApi:
    dialect = DIALECT

    def __init__(
        self, service: Service, embedders: Embedders, requests: OpenRequests, keys: Keys
    ) -> None:
        self._service, self._requests = service, requests
        self._embedders, self._keys = embedders, keys
        self.routes = [
            Route("/api/v1/model", self._model),
            _fact("/api/v1/info/version", {"result": _API_VERSION}),
            _fact("/api/v1/config/max_length", {"value": DEFAULT_MAX_LENGTH}),
            Route("/api/v1/config/max_context_length", self._context),
            Route("/api/extra/true_max_context_length", self._context),
            Route("/api/extra/version", self._version),
            Route("/api/extra/perf", self._perf),
            Route("/api/v1/generate", partial(self._generate, stream=False), methods=["POST"]),
            Route(
                "/api/extra/generate/stream", partial(self._generate, stream=True), methods=["POST"]
            ),
            Route("/api/extra/generate/check", self._check, methods=["GET", "POST"]),
            Route("/api/extra/last_logprobs", self._last_logprobs, methods=["GET", "POST"]),
            Route("/api/extra/tokenize", self._count_tokens, methods=["POST"]),
            Route("/api/extra/detokenize", self._detokenize, methods=["POST"]),
            _fact("/api/v1/config/soft_prompts_list", {"values": []}),
            Route("/api/v1/config/soft_prompt", _soft_prompt, methods=["GET", "PUT"]),
            Route("/api/extra/abort", self._abort, methods=["POST"]),
            Route("/api/extra/tokencount", self._count_tokens, methods=["POST"]),
        ]

    async def _version(self, http: HttpRequest) -> Response:
        """It is asked while the model loads, too."""
        sees = False
        with suppress(Unavailable):
            sees = (await self._service.models.latest_loaded()).info.sees_pictures
        server = {"result": _SERVER_NAME, "version": _SERVER_VERSION}
        abilities = {"vision": sees, "embeddings": self._embedders.embeds}
        lacking = dict.fromkeys(("txt2img", "transcribe"), False)
        is_protected = self._keys.are_required_of(http)
        # 1 is an admin panel with no password, and 2 one that asks for it.
        admin = 2 if is_protected else int(self._keys.is_owner(http))
        access = {"protected": is_protected, "admin": admin}
        return JSONResponse(server | access | abilities | lacking)

    async def _model(self, _: HttpRequest) -> Response:
        return JSONResponse({"result": (await self._service.models.latest_loaded()).info.name})

    async def _context(self, _: HttpRequest) -> Response:
        return JSONResponse({"value": (await self._service.models.latest_loaded()).info.context})

    async def _perf(self, http: HttpRequest) -> Response:
        service, owner = self._service, self._requests.owner(http)
        last = service.history.last_done(owner) or Done("length", Usage(0), seed=-1)
        timings = figures.report(last)["timings"]
        perf = {
            "last_process": timings["prompt_per_token_ms"],
            "last_eval": timings["predicted_per_token_ms"],
            "last_token_count": last.usage.reply_tokens,
            "last_seed": last.seed,
            "total_gens": service.history.finished,
            "stop_reason": _STOP_REASONS[last.finish],
            "queue": service.queued,
            "idle": 0 if service.writing or service.queued else 1,
            "uptime": time.monotonic() - service.started,
        }
        return JSONResponse(perf)

    async def _generate(self, http: HttpRequest, *, stream: bool) -> Response:
        body = await read_body(http)
        if body.get("logprobs") is True:
            body.setdefault("top_logprobs", _ALTERNATIVES)
        batch = read_without_echo(body, DIALECT, self._requests.owner(http))
        if stream and batch.size > 1:
            field = "n" if batch.n > 1 else "prompt"
            raise RequestError("a stream here holds one reply; use /api/v1/generate", field)
        completion = await self._requests.start(http, body, batch)
        encoder = _Encoder(completion.has_logprobs, completion.model)
        return Delivery(completion, DIALECT, encoder, stream=stream)

    async def _check(self, http: HttpRequest) -> Response:
        body = {**http.query_params, **await read_body(http)}
        return JSONResponse({"results": [{"text": self._requests.written_so_far(http, body).text}]})

    async def _last_logprobs(self, http: HttpRequest) -> Response:
        written = self._requests.written_so_far(
            http, {**http.query_params, **await read_body(http)}
        )
        listed = figures.probabilities(tuple(t for t in written.tokens if t.logprob is not None))
        return JSONResponse({"logprobs": {"content": listed} if listed else None})

    async def _detokenize(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        async with self._service.models.using(optional(body, "model", forms.text, "")) as model:
            text = await model.backend.detokenize(required(body, "ids", forms.token_ids))
        return JSONResponse({"result": text, "success": True})

    async def _abort(self, http: HttpRequest) -> Response:
        # KoboldCpp answers with strings.
        aborted = str(self._requests.abort(http, await read_body(http))).lower()
        return JSONResponse({"success": aborted, "done": aborted})

    async def _count_tokens(self, http: HttpRequest) -> Response:
        body = await read_body(http)
        text = required(body, "prompt", forms.text)
        add_bos = optional(body, "special", forms.switch, True)
        async with self._service.models.using(optional(body, "model", forms.text, "")) as model:
            if not model.info.tokenizes:
                return JSONResponse(
                    {"value": await model.backend.count_tokens(text, add_bos=add_bos), "ids": []}
                )
            tokens = await model.backend.tokenize(text, add_bos=add_bos)
        return JSONResponse({"value": len(tokens), "ids": tokens})
