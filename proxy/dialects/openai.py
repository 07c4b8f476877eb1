"""OpenAI's text and chat completions."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.native.events import Done, Event, Text
from tapster.presets.fields import forms
from tapster.presets.fields.aliases import optional
from tapster.presets.fields.forms import Json
from tapster.presets.selection import MODEL_PREFIX
from tapster.proxy.body import read_body
from tapster.proxy.delivery import Delivery
from tapster.proxy.dialects import figures
from tapster.proxy.dialects.calls import Calls
from tapster.proxy.dialects.dialect import LLAMA_DEFAULTS, Dialect
from tapster.proxy.dialects.llamacpp import error_type
from tapster.proxy.dialects.reading import read_request
from tapster.proxy.problems import Problem

_NO_TEXT = Text("", ())


def _error_body(problem: Problem) -> Json:
    code = {401: "invalid_api_key"}.get(problem.status)
    error = {"message": problem.message, "type": error_type(problem), "param": problem.field}
    return {"error": error | {"code": "context_length_exceeded" if problem.overflow else code}}


DIALECT = Dialect(
    own_names=(), defaults=LLAMA_DEFAULTS, error_body=_error_body, stream_end="data: [DONE]\n\n"
)


def _usage(done: Done) -> Json:
    usage = done.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.reply_tokens,
        "total_tokens": usage.prompt_tokens + usage.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class _Encoder(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, *, with_logprobs: bool, usage_apart: bool) -> None:
        identifier = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._with_logprobs, self._usage_apart = with_logprobs, usage_apart

    @abstractmethod
    def _content(self, text: Text, *, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, text: Text) -> Json: ...

    def _answer(self, text: Text, done: Done | None, *, streamed: bool) -> Json:
        wants_logprobs = self._with_logprobs and (text.tokens or not streamed)
        choice = {
            "index": 0,
            **self._content(text, streamed=streamed),
            "logprobs": self._logprobs(text) if wants_logprobs else None,
            "finish_reason": figures.finish_reason(done) if done else None,
        }
        kind = self.chunk_object if streamed else self.whole_object
        return {**self._head, "object": kind, "choices": [choice]}

    def chunks(self, event: Event) -> list[Json]:
        if isinstance(event, Text):
            return [self._answer(event, None, streamed=True)]
        if not isinstance(event, Done):
            return []
        last = self._answer(_NO_TEXT, event, streamed=True) | figures.report(event)
        counted = last | {"usage": _usage(event)}
        return [last, counted | {"choices": []}] if self._usage_apart else [counted]

    def whole(self, parts: list[Text], done: Done) -> Json:
        reply = figures.joined(parts)
        return self._answer(reply, done, streamed=False) | {
            "usage": _usage(done),
            **figures.report(done),
        }


class _TextEncoder(_Encoder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _content(self, text: Text, *, streamed: bool) -> Json:
        return {"text": text.text}

    def _logprobs(self, text: Text) -> Json:
        spellings, offsets = [figures.spelled(token) for token in text.tokens], []
        for spelling in spellings:
            offsets.append(self._offset)
            self._offset += len(spelling)
        return {
            "tokens": spellings,
            "token_logprobs": [token.logprob for token in text.tokens],
            "top_logprobs": [
                {figures.spelled(other): other.logprob for other in token.alternatives}
                for token in text.tokens
            ],
            "text_offset": offsets,
        }


class _ChatEncoder(_Encoder):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    _opened = False

    def _content(self, text: Text, *, streamed: bool) -> Json:
        role = {} if self._opened else {"role": "assistant"}
        self._opened = True
        said = {"reasoning_content" if text.is_reasoning else "content": text.text}
        return {"delta" if streamed else "message": role | said}

    def whole(self, parts: list[Text], done: Done) -> Json:
        answer = super().whole(parts, done)
        if reasoning := "".join(part.text for part in parts if part.is_reasoning):
            answer["choices"][0]["message"]["reasoning_content"] = reasoning
        return answer

    def _logprobs(self, text: Text) -> Json:
        return {"content": figures.probabilities(text.tokens)}


class OpenAiApi:
    dialect = DIALECT

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._created = int(time.time())
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", partial(self._complete, chat=False), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._complete, chat=True), methods=["POST"]),
        ]

    def _description(self) -> Json:
        info = self._calls.service.backend.info
        described = {"id": info.name, "object": "model", "created": self._created}
        return described | {"owned_by": "tapster", "context_length": info.context}

    async def _models(self, _: HttpRequest) -> Response:
        model, cast = self._description(), await asyncio.to_thread(self._calls.service.library.cast)
        characters = [model | {"id": MODEL_PREFIX + stem} for stem in sorted(cast)]
        return JSONResponse({"object": "list", "data": [model, *characters]})

    async def _model(self, _: HttpRequest) -> Response:
        return JSONResponse(self._description())

    async def _complete(self, http: HttpRequest, *, chat: bool) -> Response:
        body = await read_body(http)
        request = read_request(body, DIALECT, self._calls.owner, chat=chat)
        stream = optional(body, "stream", forms.switch, False)
        options = optional(body, "stream_options", forms.table, {})
        usage_apart = optional(options, "include_usage", forms.switch, False)
        model = self._calls.service.backend.info.name
        reply = await self._calls.start(http, body, request)
        encoder = (_ChatEncoder if chat else _TextEncoder)(
            model, with_logprobs=reply.request.logprobs is not None, usage_apart=usage_apart
        )
        return Delivery(reply, DIALECT, encoder, stream=stream)
