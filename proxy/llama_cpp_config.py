"""Reads llama-cpp-python's JSON config file as a Tapster config."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tapster.native.errors import StartupError
from tapster.presets.settings import forms
from tapster.presets.settings.forms import Json

log = logging.getLogger(__name__)

_GGML_TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl",
    30: "bf16",
}  # fmt: skip
_ROPE_SCALING = {-1: None, 0: "none", 1: "linear", 2: "yarn"}


def _as_is(value: Any) -> Any:
    return value


def _if_positive(value: Any) -> Any:
    """They write 0 or -1 for "the model's own" and for "all"."""
    return None if forms.number(value) <= 0 else value


def _among(names: dict[int, Any]) -> Callable[[Any], Any]:
    return lambda value: names.get(forms.integer(value), value)


_SERVER_KEYS = {
    **{key: key for key in ("host", "port", "api_key")},
    "ssl_certfile": "ssl_cert_file",
    "ssl_keyfile": "ssl_key_file",
}
_MODEL_KEYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **{
        key: (key, _as_is)
        for key in (
            *("model", "chat_format", "rpc_servers"),
            *("hf_pretrained_model_name_or_path", "hf_tokenizer_config_path"),
        )
    },
    **{
        key: (key, _if_positive)
        for key in (
            *("rope_freq_base", "rope_freq_scale", "yarn_orig_ctx"),
            *("yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"),
        )
    },
    "yarn_ext_factor": ("yarn_ext_factor", lambda v: None if forms.number(v) < 0 else v),
    "kv_overrides": ("override_kv", _as_is),
    "lora_path": ("lora", _as_is),
    "clip_model_path": ("mmproj", _as_is),
    "model_alias": ("alias", _as_is),
    "n_gpu_layers": ("gpu_layers", _as_is),
    "n_ctx": ("ctx_size", _if_positive),
    "n_batch": ("batch_size", lambda value: max(32, forms.integer(value))),
    "n_ubatch": ("ubatch_size", lambda value: max(32, forms.integer(value))),
    "n_threads": ("threads", _if_positive),
    "n_threads_batch": ("threads_batch", _if_positive),
    "rope_scaling_type": ("rope_scaling", _among(_ROPE_SCALING)),
    "offload_kqv": ("kv_offload", forms.switch),
    "flash_attn": ("flash_attn", forms.switch),
    "use_mmap": ("mmap", forms.switch),
    "use_mlock": ("mlock", forms.switch),
    "main_gpu": ("main_gpu", _as_is),
    "tensor_split": ("tensor_split", _as_is),
    "split_mode": ("split_mode", _among({0: "none", 1: "layer", 2: "row", 3: "tensor"})),
    "type_k": ("cache_type_k", _among(_GGML_TYPES)),
    "type_v": ("cache_type_v", _among(_GGML_TYPES)),
}
_DEFAULTS = {"last_n_tokens_size": "repeat_last_n", "chat_template_kwargs": "chat_template_kwargs"}
# At these values a key asks for what Tapster does anyway.
_AS_TAPSTER_IS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("logits_all", "mul_mat_q", "verbose", "cache"), (True, False)),
    **dict.fromkeys(("interrupt_requests", "disable_ping_events", "embedding"), (False,)),
    **dict.fromkeys(("vocab_only", "numa"), (False,)),
    "seed": (-1, "-1", 2**32 - 1),
}
# Going on without these would give other answers.
_FATAL = ("lora_base",)


def translate(text: str, path: Path) -> Json:
    ignored: list[str] = []
    try:
        top = _tidy(json.loads(text))
        models = [
            _model(_tidy(entry), ignored) for entry in forms.listed(top.pop("models", [])) if entry
        ]
        table = {"port": 8000} | {own: top.pop(k) for k, own in _SERVER_KEYS.items() if k in top}
        _note_ignored(top, ignored)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not a usable llama-cpp-python config: {error}.") from error
    if ignored:
        names = ", ".join(dict.fromkeys(ignored))
        log.warning("%s: Tapster cannot honour these keys, which have no effect: %s.", path, names)
    return table | {"models": models}


def _tidy(table: Any) -> Json:
    tidy = {key.strip().lower(): value for key, value in forms.table(table).items()}
    if len(tidy) < len(table):
        raise ValueError("a key is set twice, in different spellings")
    stripped = {k: v.strip() if isinstance(v, str) else v for k, v in tidy.items()}
    return {key: value for key, value in stripped.items() if value not in (None, "", [])}


def _model(entry: Json, ignored: list[str]) -> Json:
    if "model" not in entry:
        raise ValueError("each of its models needs a model")
    # Their default name for a model is its path as written.
    model: Json = {"alias": entry["model"]}
    for key in entry.keys() & _MODEL_KEYS.keys():
        name, convert = _MODEL_KEYS[key]
        try:
            model[name] = convert(entry.pop(key))
        except ValueError as error:
            raise ValueError(f"{key} has a value of the wrong kind") from error
    if repo := entry.pop("hf_model_repo_id", None):
        # There, model is a pattern such as *Q4_0.gguf.
        model["model"] = f"{repo}:{str(model['model']).removesuffix('.gguf').strip('*.-')}"
    model["defaults"] = {name: entry.pop(key) for key, name in _DEFAULTS.items() if key in entry}
    _note_ignored(entry, ignored)
    return {name: value for name, value in model.items() if value is not None}


def _note_ignored(table: Json, ignored: list[str]) -> None:
    for key, value in table.items():
        if key in _FATAL:
            raise ValueError(f"Tapster does not support {key}. Remove it to run without")
        with suppress(ValueError):
            value = forms.switch(value)
        if value not in _AS_TAPSTER_IS.get(key, ()):
            ignored.append(key)
