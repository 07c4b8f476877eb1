"""Reads one event of another server's stream. A shape that is wrong raises ValueError."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field

from tapster.native.events import Finish, Progress, Token, ToolCallPiece
from tapster.presets.settings.forms import Json


@dataclass
class Chunk:
    text: str = ""
    reasoning: str = ""
    tokens: tuple[Token, ...] = ()
    calls: list[ToolCallPiece] = field(default_factory=list)
    progress: Progress | None = None
    finish: Finish | None = None
    stop_string: str = ""
    # By the names in `Usage`.
    usage: Json = field(default_factory=dict)


class _Probability(BaseModel):
    id: int = 0
    token: str = ""
    bytes: list[int] | None = None
    logprob: float | None = None
    top_logprobs: list["_Probability"] | None = None

    def as_token(self) -> Token:
        piece = self.token.encode(errors="replace") if self.bytes is None else bytes(self.bytes)
        return Token(
            self.id, piece, self.logprob, tuple(p.as_token() for p in self.top_logprobs or ())
        )


class _Logprobs(BaseModel):
    content: list[_Probability] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    def as_tokens(self) -> tuple[Token, ...]:
        spellings = self.tokens or []
        rows = zip(
            spellings,
            self.token_logprobs or [],
            self.top_logprobs or [None] * len(spellings),
            strict=False,
        )
        listed = self.content or [
            _Probability(
                token=token,
                logprob=logprob,
                top_logprobs=[_Probability(token=t, logprob=p) for t, p in (top or {}).items()],
            )
            for token, logprob, top in rows
        ]
        return tuple(probability.as_token() for probability in listed)


class _Timings(BaseModel):
    cache_n: int = 0
    cache_moved_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0
    no_splice_reason: str | None = None

    def as_usage(self) -> Json:
        return {
            "prompt_tokens": self.cache_n + self.prompt_n,
            "reply_tokens": self.predicted_n,
            "exact_tokens": self.cache_n - self.cache_moved_n,
            "moved_tokens": self.cache_moved_n,
            "no_splice_reason": self.no_splice_reason,
        }


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _Call(BaseModel):
    index: int = 0
    id: str | None = None
    function: _Function = _Function()


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    text: str | None = None
    delta: _Delta = _Delta()
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: dict[str, int | None] | None = None


class _OpenAi(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None


def _finish(reason: str | None) -> Finish | None:
    # KoboldCpp 1.76 spells null as text.
    if reason in (None, "", "null"):
        return None
    if reason in ("error", "abort", "content_filter"):
        raise ValueError(f"it ended the reply with {reason!r}")
    endings: dict[str | None, Finish] = {"length": "length", "tool_calls": "calls"}
    return endings.get(reason, "eos")


def openai(raw: Any) -> Chunk:
    event = _OpenAi.model_validate(raw)
    choice = (event.choices or [_Choice()])[0]
    delta, usage = choice.delta, event.usage
    chunk = Chunk(
        text=choice.text or delta.content or "",
        reasoning=delta.reasoning_content or delta.reasoning or "",
        tokens=choice.logprobs.as_tokens() if choice.logprobs else (),
        calls=[
            ToolCallPiece(
                call.index, call.function.arguments or "", call.id or "", call.function.name or ""
            )
            for call in delta.tool_calls or ()
        ],
        finish=_finish(choice.finish_reason),
    )
    if event.timings:
        chunk.usage = event.timings.as_usage()
    elif usage:
        cached = (usage.prompt_tokens_details or {}).get("cached_tokens") or 0
        chunk.usage = {
            "prompt_tokens": usage.prompt_tokens,
            "reply_tokens": usage.completion_tokens,
            "exact_tokens": cached,
        }
    return chunk


class _Progress(BaseModel):
    total: int
    cache: int
    processed: int
    time_ms: float


class _LlamaCpp(BaseModel):
    content: str
    stop: bool = False
    stop_type: str = ""
    stopping_word: str = ""
    completion_probabilities: list[_Probability] = Field(default_factory=list)
    prompt_progress: _Progress | None = None
    timings: _Timings | None = None


def llamacpp(raw: Any) -> Chunk:
    event = _LlamaCpp.model_validate(raw)
    endings: dict[str, Finish] = {"limit": "length", "word": "stop", "none": "cancelled"}
    done = event.prompt_progress
    return Chunk(
        text=event.content,
        tokens=tuple(probability.as_token() for probability in event.completion_probabilities),
        progress=Progress(done.total, done.cache, done.processed, done.time_ms / 1000)
        if done
        else None,
        finish=endings.get(event.stop_type, "eos") if event.stop else None,
        stop_string=event.stopping_word,
        usage=event.timings.as_usage() if event.timings else {},
    )


class _KoboldCpp(BaseModel):
    token: str
    finish_reason: str | None = None


def koboldcpp(raw: Any) -> Chunk:
    event = _KoboldCpp.model_validate(raw)
    return Chunk(event.token, finish=_finish(event.finish_reason))


class _Whole(BaseModel):
    text: str


def whole(results: Any) -> Chunk:
    """KoboldAI's results and the Horde's generations."""
    if not (results and isinstance(results, list)):
        raise ValueError("it holds no text")
    return Chunk(_Whole.model_validate(results[0]).text, finish="eos")


class _Ollama(BaseModel):
    response: str = ""
    done: bool
    done_reason: str = "stop"
    prompt_eval_count: int = 0
    eval_count: int = 0


def ollama(raw: Any) -> Chunk:
    event = _Ollama.model_validate(raw)
    if not event.done:
        return Chunk(event.response)
    usage = {"prompt_tokens": event.prompt_eval_count, "reply_tokens": event.eval_count}
    return Chunk(event.response, finish=_finish(event.done_reason), usage=usage)
