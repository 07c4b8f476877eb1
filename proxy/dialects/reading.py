"""Reads a body into requests."""

import hashlib
from dataclasses import replace

from tapster.native.errors import RequestError
from tapster.presets.request import Request
from tapster.presets.settings import forms, unsupported
from tapster.presets.settings.aliases import optional, read_settings, required
from tapster.presets.settings.forms import Json
from tapster.presets.settings.values import RequestSettings
from tapster.proxy.dialects import chats, refusals
from tapster.proxy.dialects.constraints import read_constraint
from tapster.proxy.dialects.dialect import Dialect
from tapster.proxy.dialects.pictures import Pictures
from tapster.proxy.serving.batch import Batch

MOST_PROMPTS = 2048
MOST_N = 128
MOST_REPLIES = 8192
_NO_ECHO = {"echo": unsupported.EMPTY}
_NO_IMAGES = {"images": unsupported.EMPTY}
_NOTHING_SET = RequestSettings()


def _salted(owner: str, salt: str) -> str:
    """A server in front of this one keeps its own callers apart by a salt."""
    return f"{owner}/salt/{hashlib.sha256(salt.encode()).hexdigest()}" if salt else owner


def _truncates(value: object) -> bool:
    if value not in ("auto", "disabled"):
        raise ValueError('must be "auto" or "disabled"')
    return value == "auto"


def _read_common(body: Json, dialect: Dialect, owner: str) -> Request:
    """All but the prompt, the messages and the tools."""
    refusals.check_unsupported(body)
    values, sent_as = read_settings(
        body, dialect.own_names, zero_range_is_off=dialect.zero_range_is_off
    )
    if values.get("seed") == 0 and dialect.zero_seed_is_random:
        values["seed"] = None
    return Request(
        model=optional(body, "model", forms.text, ""),
        constraint=read_constraint(body),
        settings=_NOTHING_SET.overlaid(dialect.defaults | values, sent_as),
        given=frozenset(values),
        may_be_cut=optional(body, "truncation", _truncates, True),
        owner=_salted(owner, optional(body, "cache_salt", forms.text, "")),
        may_be_stored=optional(body, "store", forms.switch, True),
    )


def read_chat(body: Json, dialect: Dialect, owner: str) -> Batch:
    refusals.refuse(body, _NO_ECHO, "works only on /v1/completions")
    refusals.refuse(body, _NO_IMAGES, "belongs inside a message")
    pictures = Pictures()
    chat = required(body, "messages", lambda value: chats.messages(value, pictures))
    messages, ending = chats.with_ending(body, chat)
    tool_use, common = chats.read_tools(body), _read_common(body, dialect, owner)
    request = replace(
        common, messages=messages, tool_use=tool_use, ending=ending, pictures=pictures.all
    )
    return Batch([request], _read_n(body))


def read_without_echo(body: Json, dialect: Dialect, owner: str) -> Batch:
    refusals.refuse(body, _NO_ECHO, "works only on /v1/completions")
    return read_prompts(body, dialect, owner)


def read_prompts(body: Json, dialect: Dialect, owner: str) -> Batch:
    refusals.refuse(body, refusals.TOOLS, "works only on /v1/chat/completions")
    pictures, n = Pictures(), _read_n(body)
    prompts = required(body, "prompt", lambda value: forms.prompts(pictures.placed(value)))
    # As in KoboldCpp, these stand ahead of the text, and outlast any cut of it.
    if marks := optional(body, "images", pictures.listed, ""):
        body = body | {"memory": marks + optional(body, "memory", forms.text, "")}
    if len(prompts) > MOST_PROMPTS:
        raise RequestError(f"is over the limit of {MOST_PROMPTS} prompts", "prompt")
    if len(prompts) * n > MOST_REPLIES:
        raise RequestError(f"makes more than the limit of {MOST_REPLIES} replies", "n")
    common, echo = _read_common(body, dialect, owner), optional(body, "echo", forms.switch, False)
    common = replace(common, pictures=pictures.all)
    return Batch([replace(common, prompt=tuple(prompt), echo=echo) for prompt in prompts], n)


def _read_n(body: Json) -> int:
    name = "n" if "n" in body else "n_cmpl"
    n = optional(body, name, forms.integer, 1)
    if not 1 <= n <= MOST_N:
        raise RequestError(f"must be from 1 to the limit of {MOST_N}", name)
    refusals.refuse(body, {"best_of": (1, n)}, "Tapster does not rank replies; use n")
    return n
