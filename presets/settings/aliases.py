"""Every name of every setting, and the reading of a table of them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from tapster.native.errors import RequestError
from tapster.native.request import DEFAULT_ORDER
from tapster.presets.settings import forms, orders
from tapster.presets.settings.forms import Json, integer, number, switch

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
    "reasoning": {"enable_thinking": switch},
    "reasoning_effort": {"reasoning_effort": lambda value: forms.text(value).strip().lower()},
    "thinking_budget": _named(
        forms.limit,
        *("thinking_budget_tokens", "reasoning_budget_tokens", "thinking_budget"),
        "reasoning_budget",
    ),
    "reasoning_apart": {"reasoning_format": lambda value: forms.text(value) != "none"},
    "logprobs": {
        "top_logprobs": integer,
        "logprobs": lambda value: (
            {True: 0}.get(value) if isinstance(value, bool) else integer(value)
        ),
        "n_probs": lambda value: integer(value) or None,
    },
    "logprobs_after_samplers": {"post_sampling_probs": forms.switch},
    "cache_mode": {"cache_mode": lambda value: forms.text(value).lower()},
    "lora": {"lora": forms.adapters},
    "temperature": _named(number, "temperature"),
    "dynatemp_range": _named(forms.distance, "dynatemp_range"),
    "dynatemp_exponent": _named(number, "dynatemp_exponent"),
    "top_k": _named(forms.top_k, "top_k"),
    "top_p": _named(number, "top_p"),
    "min_p": _named(number, "min_p"),
    "typical": _named(number, "typical_p", "typical"),
    "top_n_sigma": _named(forms.off_below_zero, "top_n_sigma", "nsigma"),
    "top_a": _named(number, "top_a"),
    "tail_free": _named(number, "tfs", "tfs_z"),
    "smoothing_factor": _named(number, "smoothing_factor"),
    "smoothing_curve": _named(forms.at_least_one, "smoothing_curve"),
    "penalty_slope": _named(forms.off_below_zero, "rep_pen_slope"),
    "banned_phrases": _named(forms.phrases, "banned_strings", "banned_tokens"),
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

# These add to a setting, and so are no alias of it.
_EXTRAS = (
    *("custom_token_bans", "dynamic_temperature", "dynatemp_low", "dynatemp_high"),
    *("temperature_last", "do_sample", "singleline", "reload_ctx", "cache_prompt"),
    *("include_reasoning", "reasoning", "thinking"),
)
# SillyTavern's lowest setting is "minimal", and it has no other way to switch reasoning off.
_NO_EFFORT = ("none", "minimal")
NAMES = (*(name for names in ALIASES.values() for name in names), *_EXTRAS)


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


def read_settings(
    body: Json, own_names: Sequence[str] = (), *, zero_range_is_off: bool = False
) -> tuple[Json, dict[str, str]]:
    """The settings that the body gives, and the name under which each came."""
    values: Json = {}
    sent_as: dict[str, str] = {}
    for setting, aliases in ALIASES.items():
        if given := [name for name in aliases if name in body]:
            name = next((name for name in own_names if name in given), given[0])
            values[setting], sent_as[setting] = required(body, name, aliases[name]), name
    for setting in ("penalty_range", "dry_range"):
        if values.get(setting) == 0 and not zero_range_is_off:
            values[setting] = None
    _add_sampling_extras(values, sent_as, body)
    _add_request_extras(values, body)
    _add_reasoning(values, body)
    return values, sent_as


def _add_sampling_extras(values: Json, sent_as: dict[str, str], body: Json) -> None:
    if bans := optional(body, "custom_token_bans", forms.token_ids, []):
        values["logit_bias"] = [
            *values.get("logit_bias", ()),
            *forms.biases([[token, False] for token in bans]),
        ]
        sent_as.setdefault("logit_bias", "custom_token_bans")
    if optional(body, "dynamic_temperature", switch, False) and "dynatemp_range" not in body:
        low, high = (optional(body, f"dynatemp_{end}", number, 1.0) for end in ("low", "high"))
        values |= {"temperature": (low + high) / 2, "dynatemp_range": abs(high - low) / 2}
        sent_as |= {"temperature": "dynatemp_low", "dynatemp_range": "dynatemp_high"}
    if optional(body, "temperature_last", switch, False):
        order = values.get("order", DEFAULT_ORDER)
        values["order"] = sorted(order, key=lambda sampler: sampler == "temperature")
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


def _add_reasoning(values: Json, body: Json) -> None:
    """Each API has its own way to switch reasoning. The plainest that was sent wins."""
    variables = values.get("template_variables", {})
    for name in ("enable_thinking", "thinking"):
        if isinstance(variables.get(name), bool):
            values.setdefault("reasoning", variables[name])
    for name in ("reasoning", "thinking"):
        for setting, value in optional(body, name, forms.reasoning, dict[str, Any]()).items():
            values.setdefault(setting, value)
    if not optional(body, "include_reasoning", switch, True):
        values.setdefault("reasoning", False)
    if effort := values.get("reasoning_effort"):
        values.setdefault("reasoning", effort not in _NO_EFFORT)
