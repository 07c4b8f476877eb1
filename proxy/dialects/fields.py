"""Every name of every setting, and the reading of a body into a `Request`."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from tapster.native.errors import RequestError
from tapster.native.request import DEFAULT_ORDER, Request, Sampling
from tapster.proxy.body import Json
from tapster.proxy.dialects import forms, orders
from tapster.proxy.dialects.dialect import Dialect
from tapster.proxy.dialects.forms import integer, number, switch
from tapster.proxy.dialects.unsupported import check_unsupported

Value = TypeVar("Value")
Form = Callable[[Any], Any]


def _named(form: Form, *names: str) -> dict[str, Form]:
    return dict.fromkeys(names, form)


# Each setting with the names that it goes by. The earlier name wins, unless a dialect says
# otherwise; OpenAI's come first, then llama.cpp's.
ALIASES: dict[str, dict[str, Form]] = {
    "max_tokens": _named(
        forms.limit,
        *("max_completion_tokens", "max_tokens", "n_predict", "max_length", "max_new_tokens"),
        "num_predict",
    ),
    "context_limit": _named(forms.size, "max_context_length", "truncation_length", "num_ctx"),
    "stop": _named(forms.phrases, "stop", "stop_sequence", "stopping_strings"),
    "keep_stop": {"trim_stop": forms.opposite, "include_stop_str_in_output": switch},
    "stop_at_eos": {"bypass_eos": forms.opposite},
    "show_special": {"render_special": switch, "skip_special_tokens": forms.opposite},
    "add_bos": {"add_bos_token": switch},
    "memory": {"memory": forms.text},
    "expand_placeholders": {"replace_instruct_placeholders": switch},
    "template_variables": {"chat_template_kwargs": forms.table},
    "logprobs": {
        "top_logprobs": integer,
        "logprobs": lambda value: (
            {True: 0}.get(value) if isinstance(value, bool) else integer(value)
        ),
        "n_probs": lambda value: integer(value) or None,
    },
    "cache_mode": {"cache_mode": lambda value: forms.text(value).lower()},
    "temperature": _named(number, "temperature"),
    "dynatemp_range": _named(number, "dynatemp_range"),
    "dynatemp_exponent": _named(number, "dynatemp_exponent"),
    "top_k": _named(forms.top_k, "top_k"),
    "top_p": _named(number, "top_p"),
    "min_p": _named(number, "min_p"),
    "typical": _named(number, "typical_p", "typical"),
    "top_n_sigma": _named(forms.off_below_zero, "top_n_sigma", "nsigma"),
    "min_keep": _named(integer, "min_keep"),
    "xtc_probability": _named(number, "xtc_probability"),
    "xtc_threshold": _named(number, "xtc_threshold"),
    "repeat_penalty": _named(number, "repeat_penalty", "rep_pen", "repetition_penalty"),
    "presence_penalty": _named(number, "presence_penalty"),
    "frequency_penalty": _named(number, "frequency_penalty"),
    "penalty_range": _named(
        forms.limit, "repeat_last_n", "rep_pen_range", "repetition_penalty_range"
    ),
    "penalize_newline": _named(switch, "penalize_nl"),
    "dry_multiplier": _named(number, "dry_multiplier"),
    "dry_base": _named(number, "dry_base"),
    "dry_allowed_length": _named(integer, "dry_allowed_length"),
    "dry_range": _named(forms.limit, "dry_penalty_last_n", "dry_range"),
    "dry_breakers": _named(forms.phrase_list, "dry_sequence_breakers"),
    "mirostat": _named(integer, "mirostat", "mirostat_mode"),
    "mirostat_tau": _named(number, "mirostat_tau"),
    "mirostat_eta": _named(number, "mirostat_eta"),
    "adaptive_target": _named(forms.absent_below_zero, "adaptive_target"),
    "adaptive_decay": _named(number, "adaptive_decay"),
    "order": {
        "samplers": orders.llamacpp,
        "sampler_order": orders.kobold,
        "sampler_priority": orders.webui,
    },
    "seed": _named(forms.seed, "seed", "sampler_seed"),
    "logit_bias": _named(forms.biases, "logit_bias"),
    "ban_eos": _named(switch, "ignore_eos", "ban_eos_token", "use_default_badwordsids"),
    "min_tokens": _named(integer, "min_tokens", "min_length"),
}


def optional(body: Json, name: str, form: Callable[[Any], Value], default: Any) -> Value:
    return required(body, name, form) if body.get(name) is not None else default


def required(body: Json, name: str, form: Callable[[Any], Value]) -> Value:
    if name not in body:
        raise RequestError("is required", name)
    try:
        return form(body[name])
    except ValidationError as error:
        raise RequestError(error.errors()[0]["msg"], name) from error
    except ValueError as error:
        raise RequestError(str(error), name) from error


def read_request(body: Json, dialect: Dialect, owner: str, *, chat: bool = False) -> Request:
    check_unsupported(body)
    values, sent_as = dict(dialect.defaults), {}
    for setting, aliases in ALIASES.items():
        preferred = (*(name for name in dialect.own_names if name in aliases), *aliases)
        if name := next((name for name in preferred if name in body), None):
            values[setting], sent_as[setting] = required(body, name, aliases[name]), name
    if chat:
        values["messages"] = required(body, "messages", forms.messages)
    else:
        values["prompt"] = required(body, "prompt", forms.prompt)
    _read_zeros(values, dialect)
    _add_sampling_extras(values, sent_as, body)
    _add_request_extras(values, body)
    sampling = {name: values.pop(name) for name in Sampling.model_fields if name in values}
    try:
        return Request.model_validate({**values, "sampling": sampling, "owner": owner})
    except ValidationError as error:
        problem = error.errors()[0]
        setting = str(next(part for part in problem["loc"] if part != "sampling"))
        raise RequestError(problem["msg"], sent_as.get(setting, setting)) from error


def _read_zeros(values: Json, dialect: Dialect) -> None:
    unset = [] if dialect.zero_range_is_off else ["penalty_range", "dry_range"]
    for setting in [*unset, *(["seed"] if dialect.zero_seed_is_random else [])]:
        values[setting] = values.get(setting) or None


def _add_sampling_extras(values: Json, sent_as: dict[str, str], body: Json) -> None:
    """Fields that add to a setting, and so are no alias of it."""
    if bans := optional(body, "custom_token_bans", forms.token_ids, []):
        values["logit_bias"] = [*values.get("logit_bias", ()), *((token, None) for token in bans)]
        sent_as.setdefault("logit_bias", "custom_token_bans")
    if optional(body, "dynamic_temperature", switch, False) and "dynatemp_range" not in body:
        low, high = (optional(body, f"dynatemp_{end}", number, 1.0) for end in ("low", "high"))
        values |= {"temperature": (low + high) / 2, "dynatemp_range": (high - low) / 2}
        sent_as |= {"temperature": "dynatemp_low", "dynatemp_range": "dynatemp_high"}
    if optional(body, "temperature_last", switch, False):
        order = values.get("order", DEFAULT_ORDER)
        values["order"] = sorted(order, key=lambda stage: stage == "temperature")
    if not optional(body, "do_sample", switch, True):
        values |= {"temperature": 0, "dynatemp_range": 0}
    if values.get("stop_at_eos") is False:
        values["ban_eos"] = False


def _add_request_extras(values: Json, body: Json) -> None:
    if optional(body, "singleline", switch, False):
        values["stop"] = [*values.get("stop", ()), "\n"]
    if optional(body, "reload_ctx", switch, False) or not optional(
        body, "cache_prompt", switch, True
    ):
        values.setdefault("cache_mode", "off")
    if body.get("logprobs") is False and "n_probs" not in body:
        values["logprobs"] = None
    if effort := optional(body, "reasoning_effort", forms.text, ""):
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        values["template_variables"] = implied | values.get("template_variables", {})
