"""The parts of an answer that every dialect spells alike."""

import math
from dataclasses import replace

from tapster.native.errors import PromptTooLong
from tapster.native.events import Done, Progress, Token
from tapster.presets.settings.forms import Json


def total(dones: list[Done]) -> Done:
    """Counts and times added up over a batch."""
    names = [name for name in vars(dones[0].usage) if name.endswith(("_tokens", "_seconds"))]
    sums: Json = {name: sum(getattr(done.usage, name) for done in dones) for name in names}
    usage = replace(dones[0].usage, **sums)
    return replace(dones[0], usage=usage, cut_tokens=sum(done.cut_tokens for done in dones))


def finish_reason(done: Done) -> str:
    return "length" if done.finish == "length" else "stop"


def report(done: Done) -> Json:
    """llama-server's timings, with what the cache did and what was cut."""
    usage = done.usage
    per_prompt_token = (
        usage.prompt_seconds / usage.evaluated_tokens if usage.evaluated_tokens else 0
    )
    timings = {
        "cache_n": usage.cached_tokens,
        "cache_exact_n": usage.exact_tokens,
        "cache_moved_n": usage.moved_tokens,
        "cache_ms": 1000 * usage.cache_seconds,
        "no_splice_reason": usage.no_splice_reason,
        "changes": {change.kind: change.tokens for change in usage.changes},
        "queue_ms": 1000 * usage.queue_seconds,
        **_phase("prompt", usage.evaluated_tokens, usage.prompt_seconds, per_prompt_token),
        **_phase(
            "predicted", usage.reply_tokens, usage.reply_seconds, usage.seconds_per_reply_token
        ),
    }
    return {
        "timings": timings,
        "truncated": done.cut_tokens > 0,
        "truncated_tokens": done.cut_tokens,
    }


def _phase(name: str, tokens: int, seconds: float, per_token: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * per_token,
        f"{name}_per_second": 1 / per_token if per_token else 0,
    }


def progress(event: Progress) -> Json:
    counts = {"total": event.total, "cache": event.cached, "processed": event.processed}
    return {"prompt_progress": counts | {"time_ms": round(1000 * event.seconds)}}


def overflow(error: PromptTooLong | None) -> Json:
    """What llama-server adds to the error."""
    if error is None:
        return {}
    counts = {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
    return {"type": "exceed_context_size_error", **counts}


def spelled(token: Token) -> str:
    return token.piece.decode(errors="replace")


def probabilities(tokens: tuple[Token, ...], *, after_samplers: bool = False) -> list[Json]:
    if after_samplers:
        # llama-server gives plain chances then, and leaves out what the samplers have cut.
        return [
            _chance(token)
            | {"top_probs": [c for c in map(_chance, token.alternatives) if c["prob"]]}
            for token in tokens
        ]
    return [
        {**_probability(token), "top_logprobs": list(map(_probability, token.alternatives))}
        for token in tokens
    ]


def _chance(token: Token) -> Json:
    described = _probability(token)
    return {"prob": math.exp(described.pop("logprob") or 0)} | described


def _probability(token: Token) -> Json:
    return {
        "id": token.id,
        "token": spelled(token),
        "bytes": list(token.piece),
        "logprob": token.logprob,
    }
