"""Reads a body into requests."""

from dataclasses import dataclass

from tapster.native.errors import RequestError
from tapster.native.request import Request
from tapster.presets.fields import chats, forms, unsupported
from tapster.presets.fields.aliases import optional, read_settings, required, with_settings
from tapster.presets.fields.constraints import read_constraint
from tapster.presets.fields.forms import Json
from tapster.proxy.dialects.dialect import Dialect

MOST_PROMPTS = 2048
MOST_N = 128
MOST_REPLIES = 8192
_NO_ECHO = {"echo": unsupported.EMPTY}


@dataclass(frozen=True)
class Batch:
    requests: list[Request]
    # Replies to each.
    n: int = 1
    echo: bool = False


def _read_settings(body: Json, dialect: Dialect, owner: str, more: Json) -> Request:
    unsupported.check_unsupported(body)
    values, sent_as = read_settings(
        body, dialect.own_names, zero_range_is_off=dialect.zero_range_is_off
    )
    if values.get("seed") == 0 and dialect.zero_seed_is_random:
        values["seed"] = None
    base = Request(
        model=optional(body, "model", forms.text, ""),
        given=frozenset(values),
        owner=owner,
        constraint=read_constraint(body),
    )
    return with_settings(base, dialect.defaults | values | more, sent_as)


def read_request(body: Json, dialect: Dialect, owner: str) -> Batch:
    """For the routes that take one prompt and give one reply."""
    unsupported.refuse(
        body, unsupported.SEVERAL_REPLIES | _NO_ECHO, "works only on /v1/completions"
    )
    unsupported.refuse(body, unsupported.TOOLS, "works only on /v1/chat/completions")
    return Batch(
        [_read_settings(body, dialect, owner, {"prompt": required(body, "prompt", forms.prompt)})]
    )


def read_chat(body: Json, dialect: Dialect, owner: str) -> Batch:
    unsupported.refuse(body, _NO_ECHO, "works only on /v1/completions")
    more = {"messages": required(body, "messages", chats.messages), **chats.read_tools(body)}
    return Batch([_read_settings(body, dialect, owner, more)], _read_n(body))


def read_prompts(body: Json, dialect: Dialect, owner: str) -> Batch:
    unsupported.refuse(body, unsupported.TOOLS, "works only on /v1/chat/completions")
    prompts, n = required(body, "prompt", forms.prompts), _read_n(body)
    if len(prompts) > MOST_PROMPTS:
        raise RequestError(f"is over the limit of {MOST_PROMPTS} prompts", "prompt")
    if len(prompts) * n > MOST_REPLIES:
        raise RequestError(f"makes more than the limit of {MOST_REPLIES} replies", "n")
    base = _read_settings(body, dialect, owner, {})
    echo = optional(body, "echo", forms.switch, False)
    base = base.model_copy(update={"score_prompt": echo and base.logprobs is not None})
    return Batch([with_settings(base, {"prompt": prompt}, {}) for prompt in prompts], n, echo)


def _read_n(body: Json) -> int:
    name = "n" if "n" in body else "n_cmpl"
    n = optional(body, name, forms.integer, 1)
    if not 1 <= n <= MOST_N:
        raise RequestError(f"must be from 1 to the limit of {MOST_N}", name)
    unsupported.refuse(body, {"best_of": (1, n)}, "Tapster does not rank replies; use n")
    return n
