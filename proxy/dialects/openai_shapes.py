"""OpenAI's text and chat completions as JSON. The routes and the Python API share it."""

import secrets
import time
from abc import ABC, abstractmethod

from tapster.native import pinned
from tapster.native.events import Done, Event, Part, Progress, Scores, Text, Token, ToolCallPiece
from tapster.presets.replies.reader import joined
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import optional
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import chats, figures
from tapster.proxy.dialects.dialect import LLAMA_DEFAULTS, Dialect
from tapster.proxy.http.errors import Problem
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.completion import Completion
from tapster.proxy.serving.encoding import Outcome

FINGERPRINT = f"{pinned.RELEASE}-{pinned.COMMIT[:7]}"


def _error_body(problem: Problem) -> Json:
    code = {401: "invalid_api_key"}.get(problem.status)
    error = {"message": problem.message, "type": problem.type, "param": problem.field}
    error["code"] = "context_length_exceeded" if problem.overflow else code
    return {"error": error | figures.overflow(problem.overflow)}


DIALECT = Dialect(
    own_names=(), defaults=LLAMA_DEFAULTS, error_body=_error_body, stream_end="data: [DONE]\n\n"
)


class OpenAiEncoder(ABC):
    """Made before the replies start, so that a bad field is refused first."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Json, batch: Batch) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "system_fingerprint": FINGERPRINT,
        }
        self._batch = batch
        options: Json = optional(body, "stream_options", forms.table, {})
        self._usage_apart = optional(options, "include_usage", forms.switch, False)
        self._with_progress = optional(body, "return_progress", forms.switch, False)
        self._calls_field = "function_call" if chats.uses_older_form(body) else "tool_calls"
        self._begun: set[int] = set()
        self._dones: dict[int, Done] = {}
        self._model = ""
        self._with_logprobs = self._after_samplers = False

    def attach(self, completion: Completion) -> None:
        """The model and the settings in force are known only once the replies have started."""
        self._model, self._with_logprobs = completion.model, completion.has_logprobs
        self._after_samplers = completion.replies[0].request.logprobs_after_samplers

    @abstractmethod
    def _content(self, index: int, parts: list[Part], *, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: tuple[Token, ...]) -> Json: ...

    def _choice(self, index: int, parts: list[Part], done: Done | None, *, streamed: bool) -> Json:
        tokens = joined(parts).tokens
        wants_logprobs = self._with_logprobs and (tokens or not streamed)
        reason = (
            self._calls_field
            if done and done.finish == "calls"
            else done and figures.finish_reason(done)
        )
        choice = {
            "index": index,
            **self._content(index, parts, streamed=streamed),
            "logprobs": self._logprobs(index, tokens) if wants_logprobs else None,
            "finish_reason": reason,
        }
        self._begun.add(index)
        return choice

    def _answer(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "model": self._model, "object": kind, "choices": choices}

    def _usage(self, dones: list[Done]) -> Json:
        # A prompt counts once, however many replies it has.
        prompts = [done.usage for done in dones[:: self._batch.n]]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(done.usage.reply_tokens for done in dones)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }

    def chunks(self, index: int, event: Event) -> list[Json]:
        if isinstance(event, Scores):
            event = Text("", event.tokens)
        if isinstance(event, Text | ToolCallPiece):
            return [
                self._answer(self.chunk_object, [self._choice(index, [event], None, streamed=True)])
            ]
        if isinstance(event, Progress) and self._with_progress:
            choice = self._choice(index, [], None, streamed=True)
            return [self._answer(self.chunk_object, [choice]) | figures.progress(event)]
        if not isinstance(event, Done):
            return []
        self._dones[index] = event
        last = self._answer(self.chunk_object, [self._choice(index, [], event, streamed=True)])
        last |= figures.report(event)
        if len(self._dones) < self._batch.size:
            return [last]
        counted = last | {"usage": self._usage([done for _, done in sorted(self._dones.items())])}
        return [last, counted | {"choices": []}] if self._usage_apart else [counted]

    def whole(self, outcomes: list[Outcome]) -> Json:
        choices = [
            self._choice(
                index,
                [Text("", outcome.scores.tokens if outcome.scores else ()), *outcome.parts],
                outcome.done,
                streamed=False,
            )
            for index, outcome in enumerate(outcomes)
        ]
        dones = [outcome.done for outcome in outcomes]
        figured = {"usage": self._usage(dones), **figures.report(figures.total(dones))}
        return self._answer(self.whole_object, choices) | figured


class TextEncoder(OpenAiEncoder):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Json, batch: Batch, echoes: list[str]) -> None:
        """`echoes` are the prompts as text, if they were asked for."""
        super().__init__(body, batch)
        self._echoes = echoes
        self._offsets: dict[int, int] = {}

    def _content(self, index: int, parts: list[Part], *, streamed: bool) -> Json:
        echoes = self._echoes and index not in self._begun
        return {
            "text": (self._echoes[index // self._batch.n] if echoes else "") + joined(parts).text
        }

    def _logprobs(self, index: int, tokens: tuple[Token, ...]) -> Json:
        spellings, offsets = [figures.spelled(token) for token in tokens], []
        for spelling in spellings:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(spelling)
        return {
            "tokens": spellings,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                None
                if token.logprob is None
                else {figures.spelled(other): other.logprob for other in token.alternatives}
                for token in tokens
            ],
            "text_offset": offsets,
        }


class ChatEncoder(OpenAiEncoder):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, parts: list[Part], *, streamed: bool) -> Json:
        said: Json = {} if index in self._begun else {"role": "assistant"}
        texts = [part for part in parts if isinstance(part, Text)]
        reasoning = "".join(part.text for part in texts if part.is_reasoning)
        calls = _calls(
            [part for part in parts if isinstance(part, ToolCallPiece)], streamed=streamed
        )
        if reasoning:
            said["reasoning_content"] = reasoning
        if calls:
            said[self._calls_field] = (
                calls if self._calls_field == "tool_calls" else calls[0]["function"]
            )
        if not (streamed and (reasoning or calls)):
            said["content"] = joined(parts).text or (None if calls else "")
        return {"delta" if streamed else "message": said}

    def _logprobs(self, index: int, tokens: tuple[Token, ...]) -> Json:
        return {"content": figures.probabilities(tokens, after_samplers=self._after_samplers)}


def _calls(pieces: list[ToolCallPiece], *, streamed: bool) -> list[Json]:
    calls: dict[int, Json] = {}
    for piece in pieces:
        call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
        call["function"]["arguments"] += piece.arguments
        if piece.name:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
        if streamed:
            call["index"] = piece.index
    return list(calls.values())
