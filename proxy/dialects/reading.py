"""Reads a body into a `Request`."""

from tapster.native.request import Request
from tapster.presets.fields import forms
from tapster.presets.fields.aliases import optional, read_settings, required, with_settings
from tapster.presets.fields.forms import Json
from tapster.presets.fields.unsupported import check_unsupported
from tapster.proxy.dialects.dialect import Dialect


def read_request(body: Json, dialect: Dialect, owner: str, *, chat: bool = False) -> Request:
    check_unsupported(body)
    values, sent_as = read_settings(
        body, dialect.own_names, zero_range_is_off=dialect.zero_range_is_off
    )
    if values.get("seed") == 0 and dialect.zero_seed_is_random:
        values["seed"] = None
    base = Request(
        model=optional(body, "model", forms.text, ""), given=frozenset(values), owner=owner
    )
    if chat:
        values["messages"] = required(body, "messages", forms.messages)
    else:
        values["prompt"] = required(body, "prompt", forms.prompt)
    return with_settings(base, dialect.defaults | values, sent_as)
