"""Turns another server's flag into Tapster's. Each function raises ValueError on a bad value.

A result may also hold `defaults`, which are request settings, and `environment`.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tapster.native.key_overrides import ARCHITECTURE
from tapster.presets.families.chat_formats import named
from tapster.presets.settings import forms
from tapster.presets.settings.forms import Json

_HUB_FILE = re.compile(
    r"https://huggingface\.co/([^/]+/[^/]+)/(?:resolve|blob)/main/([^?]+)(\?.*)?"
)
_KV_TYPES = {"0": "f16", "1": "q8_0", "2": "q4_0", "3": "bf16"}
_TEMPLATE_NAMES = {"llama2": "llama-2", "llama2-sys": "llama-2", "llama3": "llama-3"}
_LOAD_MODES: dict[str, Json] = {
    "auto": {},
    "mmap": {},
    "none": {"mmap": False},
    "dio": {"mmap": False},
    "mlock": {"mmap": False, "mlock": True},
    "mmap+mlock": {"mlock": True},
}
_SMALLEST_BATCH = 32


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [] if value is True else [value]
    return [str(item).strip().lower() for item in items]


def _table(value: Any) -> Json:
    return forms.table(json.loads(value) if isinstance(value, str) else value)


def _model_or_url(value: Any) -> Json:
    name = forms.text(value[0] if isinstance(value, list) else value)
    if on_hub := _HUB_FILE.fullmatch(name):
        return {"model": f"{on_hub[1]}:{unquote(on_hub[2])}"}
    if "://" in name:
        raise ValueError("Tapster downloads only from Hugging Face. Download it, and name the file")
    return {"model": name}


def _load_mode(value: Any) -> Json:
    if forms.text(value) not in _LOAD_MODES:
        raise ValueError(f"must be one of {', '.join(_LOAD_MODES)}")
    return _LOAD_MODES[value]


def _api_key_file(value: Any) -> Json:
    lines = map(str.strip, Path(value).read_text("utf-8-sig").splitlines())
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise ValueError("the file holds no key")
    return {"api_keys": keys}


def _cors_origins(value: Any) -> Json:
    """llama-server's "localhost" allows only its own page, as Tapster does anyway."""
    origins = [origin for word in value.split(",") if (origin := word.strip()) != "localhost"]
    return {"allowed_origins": origins, "allowed_hosts": [o for o in origins if "://" in o]}


def _chat_template(value: Any) -> Json:
    name = _TEMPLATE_NAMES.get(value, value)
    if name not in named.NAMES:
        raise ValueError("Tapster has no layout of that name. Use --chat-template-file")
    return {"chat_format": name}


def _logit_bias(value: Any) -> Json:
    if not (found := re.fullmatch(r"(\d+)([+-].+)", value)):
        raise ValueError("must be a token's id and a signed number, such as 15043-1")
    bias = False if found[2].lower() == "-inf" else forms.number(found[2])
    return {"defaults": {"logit_bias": [[int(found[1]), bias]]}}


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _kobold_layers(value: Any) -> Json:
    # There -1 means as many as fit, and the bare flag means one.
    layers = 1 if value is True else forms.integer(value)
    return {"gpu_layers": "auto" if layers < 0 else layers}


def _kobold_batch(value: Any) -> Json:
    return dict.fromkeys(("batch_size", "ubatch_size"), max(_SMALLEST_BATCH, forms.integer(value)))


def _kv_types(value: Any) -> Json:
    (word,) = _words(value)
    return {"kv_type": _KV_TYPES.get(word, word)}


def _cuda_options(value: Any) -> Json:
    """The build is left to the hardware, since AMD's users write the same flag."""
    words = _words(value)
    flags: Json = {"kv_offload": False} if "lowvram" in words else {}
    if "rowsplit" in words:
        flags["split_mode"] = "row"
    if card := next((word for word in words if word.isdigit()), None):
        # KoboldCpp numbers the cards as nvidia-smi does, and CUDA by itself does not.
        flags |= {"cuda_card": int(card), "environment": {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}}
    return flags


def _vulkan_devices(value: Any) -> Json:
    devices = [f"Vulkan{forms.integer(word)}" for word in _words(value)]
    return {"llama_build": "vulkan"} | ({"device": devices} if devices else {})


def _rope(value: Any) -> Json:
    scale, base, *_ = [*map(forms.number, _words(value)), 10_000, 10_000]
    # A scale of 0 leaves both to the model.
    return {"rope_freq_scale": scale, "rope_freq_base": base} if scale else {}


def _speculation_types(value: Any) -> Json:
    """Tapster's one lookup stands for all of llama-server's."""
    kinds = {kind.strip() for kind in forms.text(value).split(",")}
    return {"speculate": "mtp" if "draft-mtp" in kinds else "off" if kinds == {"none"} else "on"}


def _certificate(value: Any) -> Json:
    if not (isinstance(value, list) and len(value) == 2):
        raise ValueError("must name two files, the certificate and its key")
    return dict(zip(("ssl_cert_file", "ssl_key_file"), value, strict=True))


CONVERSIONS: dict[str, Callable[[Any], Json]] = {
    "model_or_url": _model_or_url,
    "embedding_model_or_url": lambda value: {"embedding_model": _model_or_url(value)["model"]},
    "mmproj_or_url": lambda value: {"mmproj": _model_or_url(value)["model"]},
    "no_mmproj": lambda _: {"mmproj_auto": False},
    "mmproj_on_cpu": lambda _: {"mmproj_offload": False},
    "hf_token": lambda token: {"environment": {"HF_TOKEN": token}},
    "offline": lambda _: {"environment": {"HF_HUB_OFFLINE": "1"}},
    "load_mode": _load_mode,
    "no_mmap": lambda _: {"mmap": False},
    "fit": lambda value: {} if forms.switch(value) else {"unfitted": True},
    "api_key_file": _api_key_file,
    "cors_origins": _cors_origins,
    "no_cache": lambda _: {"cache_mode": "off"},
    "chat_template": _chat_template,
    "template_variables": lambda value: {"defaults": {"chat_template_kwargs": _table(value)}},
    "request_defaults": lambda value: {"defaults": _table(value)},
    # llama-server's "auto" switches reasoning on wherever the template has a switch.
    "reasoning": lambda value: {
        "defaults": {"enable_thinking": value == "auto" or forms.switch(value)}
    },
    "ignore_eos": lambda _: {"defaults": {"ignore_eos": True}},
    "render_special": lambda _: {"defaults": {"render_special": True}},
    "no_bos": lambda _: {"defaults": {"add_bos_token": False}},
    "stop": lambda text: {"defaults": {"stop": [_unescaped(text)]}},
    "logit_bias": _logit_bias,
    "dry_breakers": lambda text: {
        "defaults": {"dry_sequence_breakers": [] if text == "none" else [_unescaped(text)]}
    },
    "kobold_layers": _kobold_layers,
    "kobold_batch": _kobold_batch,
    "kobold_ubatch": lambda value: {"ubatch_size": max(_SMALLEST_BATCH, forms.integer(value))},
    "kobold_experts": lambda value: {"cpu_moe": True} if value is True else {"n_cpu_moe": value},
    "no_flash_attn": lambda _: {"flash_attn": "off"},
    "kv_types": _kv_types,
    "cuda_options": _cuda_options,
    "vulkan_devices": _vulkan_devices,
    "cpu_only": lambda _: {"llama_build": "cpu", "device": "none"},
    "no_kv_offload": lambda _: {"kv_offload": False},
    "rope": _rope,
    "certificate": _certificate,
    "key_overrides": lambda value: {"override_kv": forms.text(value).split(",")},
    "experts_used": lambda value: {
        "override_kv": [f"{ARCHITECTURE}.expert_used_count=int:{forms.integer(value)}"]
    },
    "mtp": lambda _: {"speculate": "mtp"},
    "speculation_types": _speculation_types,
}
