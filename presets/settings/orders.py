"""The three ways to write the order of samplers."""

import re
from typing import Any

from tapster.native.request import DEFAULT_ORDER, SamplerName
from tapster.native.settings import tidy_key
from tapster.presets.settings import forms

_KOBOLD: tuple[tuple[SamplerName, ...], ...] = (
    ("top_k",), ("top_a",), ("top_p", "min_p"), ("tail_free",), ("typical",), ("temperature",),
    ("penalties",),
)  # fmt: skip
_PENALTY_ID = 6
_NOT_IN_LLAMACPP: tuple[SamplerName, ...] = ("top_a", "tail_free")
_LETTERS = dict(
    zip("edskypmxt", [s for s in DEFAULT_ORDER if s not in _NOT_IN_LLAMACPP], strict=True)
)
_NAMES: dict[str, SamplerName] = {
    **{sampler: sampler for sampler in DEFAULT_ORDER},
    "typ_p": "typical",
    "typ": "typical",
    "typical_p": "typical",
    "tfs": "tail_free",
    "tfs_z": "tail_free",
    "top_nsigma": "top_n_sigma",
    "nucleus": "top_p",
    "temp": "temperature",
    "dynamic_temperature": "temperature",
    "repetition_penalty": "penalties",
    "presence_penalty": "penalties",
    "frequency_penalty": "penalties",
}
# These have a fixed place, or their own field says that they are not supported.
_UNPLACED = frozenset({
    "adaptive_p", "mirostat", "quadratic_sampling", "epsilon_cutoff",
    "eta_cutoff", "encoder_repetition_penalty", "no_repeat_ngram", "quadratic",
})  # fmt: skip


def kobold(value: Any) -> list[SamplerName]:
    ids = forms.token_ids(value) or [6, 0, 1, 3, 4, 2, 5]
    if not all(0 <= number < len(_KOBOLD) for number in ids):
        raise ValueError(f"holds numbers from 0 to {len(_KOBOLD) - 1} only")
    if _PENALTY_ID not in ids:
        ids.insert(0, _PENALTY_ID)
    samplers = [sampler for number in ids for sampler in _KOBOLD[number]]
    # Top-n-sigma measures the spread of all logits, so it goes ahead of every cut.
    samplers.insert(1 if samplers[0] == "penalties" else 0, "top_n_sigma")
    return ["dry", *samplers, "xtc"]


def llamacpp(value: Any) -> list[SamplerName]:
    """One of llama.cpp's samplers that is left out is off. Ours go ahead of temperature."""
    samplers = _named(value)
    at = samplers.index("temperature") if "temperature" in samplers else len(samplers)
    samplers[at:at] = [sampler for sampler in _NOT_IN_LLAMACPP if sampler not in samplers]
    return samplers


def _named(value: Any) -> list[SamplerName]:
    if isinstance(value, str) and re.fullmatch("[edskypmxtaf]+", value) and value not in _NAMES:
        return [_LETTERS[letter] for letter in value if letter in _LETTERS]
    names = re.split(r"[;,\s]", value) if isinstance(value, str) else value
    tidy = list(map(tidy_key, forms.phrases(names)))
    # Aphrodite runs these two as one.
    if "top_p_top_k" in tidy:
        at = tidy.index("top_p_top_k")
        tidy[at : at + 1] = ["top_k", "top_p"]
    for name in tidy:
        if name not in _NAMES and name not in _UNPLACED:
            raise ValueError(f"{name[:40]!r} is not a sampler; use {', '.join(DEFAULT_ORDER)}")
    return list(dict.fromkeys(_NAMES[name] for name in tidy if name in _NAMES))


def webui(value: Any) -> list[SamplerName]:
    """A sampler that is left out goes last."""
    return list(dict.fromkeys([*_named(value), *DEFAULT_ORDER]))
