"""llama.cpp server's own answers as JSON."""

from functools import reduce
from typing import Any

from tapster.native.events import Done, Event, Progress, Text
from tapster.native.request import GenerationSettings
from tapster.presets.replies.reader import joined
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import ALIASES, optional
from tapster.presets.settings.forms import Json
from tapster.proxy.dialects import figures
from tapster.proxy.dialects.dialect import LLAMA_DEFAULTS, Dialect
from tapster.proxy.dialects.openai_shapes import OpenAiEncoder
from tapster.proxy.http.errors import Problem
from tapster.proxy.serving.batch import Batch
from tapster.proxy.serving.completion import Completion
from tapster.proxy.serving.encoding import Outcome

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit", "cancelled": "none"}


def _error_body(problem: Problem) -> Json:
    error = {"code": problem.status, "message": problem.message, "type": problem.type}
    return {"error": error | figures.overflow(problem.overflow)}


DIALECT = Dialect(
    own_names=("n_predict", "n_probs"),
    defaults=LLAMA_DEFAULTS,
    error_body=_error_body,
    zero_range_is_off=True,
)


def generation_settings(request: GenerationSettings) -> Json:
    """The settings in force, under llama.cpp's names, which each come first in the table."""
    values = request.sampling.model_dump(exclude={"logit_bias"})
    named = {next(iter(ALIASES[name])): value for name, value in values.items()}
    named |= {"n_predict": request.max_tokens, "stop": request.stop}
    biases = [{"token": token, "bias": bias} for token, bias in request.sampling.logit_bias]
    return {name: -1 if value is None else value for name, value in named.items()} | {
        "logit_bias": biases
    }


class LlamaCppEncoder:
    def __init__(self, body: Json, batch: Batch) -> None:
        self._with_progress, self._with_tokens = (
            optional(body, name, forms.switch, False)
            for name in ("return_progress", "return_tokens")
        )
        self._fields: list[str] = optional(body, "response_fields", forms.phrases, [])
        self._prompts = body["prompt"] if len(batch.requests) > 1 else [body["prompt"]]
        self._n = batch.n
        self._with_new_line: set[int] = set()

    def attach(self, completion: Completion) -> None:
        self._completion = completion

    def _content(self, index: int, text: Text, *, with_tokens: bool) -> Json:
        if "\n" in text.text:
            self._with_new_line.add(index)
        tokens = [token.id for token in text.tokens] if with_tokens else []
        content = {"index": index, "content": text.text, "tokens": tokens, "stop": False}
        if self._completion.has_logprobs and text.tokens:
            after = self._completion.replies[index].request.logprobs_after_samplers
            content["completion_probabilities"] = figures.probabilities(
                text.tokens, after_samplers=after
            )
        return content

    def chunks(self, index: int, event: Event) -> list[Json]:
        match event:
            case Text():
                return [self._content(index, event, with_tokens=True)]
            case Done():
                return [self.result(index, Outcome(event))]
            case Progress() if self._with_progress:
                empty = self._content(index, Text("", ()), with_tokens=False)
                return [empty | figures.progress(event)]
        return []

    def whole(self, outcomes: list[Outcome]) -> Json | list[Json]:
        results = [self.result(index, outcome) for index, outcome in enumerate(outcomes)]
        return results if len(results) > 1 else results[0]

    def result(self, index: int, outcome: Outcome) -> Json:
        done, request = outcome.done, self._completion.replies[index].request
        result = {
            **self._content(index, joined(outcome.parts), with_tokens=self._with_tokens),
            "stop": True,
            "model": self._completion.model,
            "prompt": self._prompts[index // self._n],
            "generation_settings": generation_settings(request) | {"seed": done.seed},
            "stop_type": _STOP_TYPES[done.finish],
            "stopping_word": done.stop_string,
            "has_new_line": index in self._with_new_line,
            "tokens_evaluated": done.usage.prompt_tokens,
            "tokens_predicted": done.usage.reply_tokens,
            "tokens_cached": done.usage.cached_tokens,
            **figures.report(done),
        }
        picked = {path: reduce(_inside, path.split("/"), result) for path in self._fields}
        return {path: value for path, value in picked.items() if value is not None} or result


def _inside(table: Any, key: str) -> Any:
    return table.get(key) if isinstance(table, dict) else None


class BothShapes:
    """OpenAI's clients and llama-server's both call /completions, and read different fields."""

    def __init__(self, openai: OpenAiEncoder, own: LlamaCppEncoder) -> None:
        self._openai, self._own = openai, own

    def attach(self, completion: Completion) -> None:
        self._openai.attach(completion)
        self._own.attach(completion)

    def chunks(self, index: int, event: Event) -> list[Json]:
        own = next(iter(self._own.chunks(index, event)), {})
        return [own | chunk for chunk in self._openai.chunks(index, event)]

    def whole(self, outcomes: list[Outcome]) -> Json:
        return self._own.result(0, outcomes[0]) | self._openai.whole(outcomes)
