"""Gives a setting another server's meaning. kinds.toml names these; None sends nothing."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tapster.native.request import Piece, SamplerName, Sampling
from tapster.native.sampling.lark import escaped

_KOBOLD_IDS = {
    "top_k": 0,
    "top_a": 1,
    "top_p": 2,
    "tail_free": 3,
    "typical": 4,
    "temperature": 5,
    "penalties": 6,
}
_WEBUI_NAMES: dict[str, tuple[str, ...]] = {
    "penalties": ("repetition_penalty", "presence_penalty", "frequency_penalty"),
    "temperature": ("temperature", "dynamic_temperature", "quadratic_sampling"),
    "tail_free": ("tfs",),
    "typical": ("typical_p",),
    "top_n_sigma": (),
}


@dataclass(frozen=True)
class RequestFacts:
    """What a conversion may need besides its value."""

    sampling: Sampling
    context: int
    # Is told what was lost on the way.
    report: Callable[[str], object]


def _llamacpp_order(order: Sequence[SamplerName], facts: RequestFacts) -> list[str]:
    names = ["typ_p" if s == "typical" else s for s in order if s not in ("top_a", "tail_free")]
    return names if facts.sampling.adaptive_target is None else [*names, "adaptive_p"]


def _kobold_order(order: Sequence[SamplerName], _: RequestFacts) -> list[int]:
    # It wants all seven. Those that were left out have been given their neutral values.
    return list(dict.fromkeys(_KOBOLD_IDS[s] for s in (*order, *_KOBOLD_IDS) if s in _KOBOLD_IDS))


def _bias_by_id(
    biases: Sequence[tuple[Piece, float | None]], facts: RequestFacts
) -> dict[str, float] | None:
    if any(isinstance(piece, str) for piece, _ in biases):
        facts.report("a logit_bias on text")
    by_id = {
        str(p): -100 if b is None else max(-100, min(100, b))
        for p, b in biases
        if isinstance(p, int)
    }
    return by_id or None


def _choice_as_gbnf(source: str, _: RequestFacts) -> str:
    def literal(text: str) -> str:
        return "".join(
            c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text
        )

    return "root ::= " + " | ".join(f'"{literal(choice)}"' for choice in json.loads(source))


def _response_format(source: str, _: RequestFacts) -> dict[str, Any]:
    if (schema := json.loads(source)) == {"type": "object"}:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


CONVERSIONS: dict[str, Callable[[Any, RequestFacts], Any]] = {
    "": lambda value, _: value,
    "opposite": lambda value, _: not value,
    "minus_one_for_off": lambda value, _: value or -1,
    "minus_one_for_all": lambda value, _: -1 if value is None else value,
    "context_for_all": lambda value, facts: facts.context if value is None else value or None,
    "at_least_one": lambda value, _: None if value is None else max(1, value),
    "above_zero": lambda value, _: value or 1,
    "one_if_greedy": lambda value, facts: value if facts.sampling.temperature else 1,
    "zero_for_flat": lambda value, _: 0 if value == 1 else value,
    # There 0 means a random seed.
    "never_zero": lambda value, _: 999_999 if value == 0 else value,
    "never_empty": lambda value, _: value or ("\x00",),
    "bare_list": lambda value, _: json.dumps(value)[1:-1],
    "uses_cache": lambda value, _: value != "off",
    "temperature_is_last": lambda order, _: "temperature" in [s for s in order if s != "xtc"][-1:],
    "llamacpp_order": _llamacpp_order,
    "kobold_order": _kobold_order,
    "webui_order": lambda order, _: [name for s in order for name in _WEBUI_NAMES.get(s, (s,))],
    "bias_by_id": _bias_by_id,
    "bias_pairs": lambda biases, _: [[p, False if b is None else b] for p, b in biases] or None,
    "parsed": lambda source, _: json.loads(source) or True,
    "response_format": _response_format,
    "json_object": lambda source, _: {"type": "json_object", "schema": json.loads(source)},
    "choice_as_gbnf": _choice_as_gbnf,
    "choice_as_regex": lambda source, _: f"({'|'.join(map(escaped, json.loads(source)))})",
    "vllm_json": lambda source, _: {"json": json.loads(source)},
    "vllm_choice": lambda source, _: {"choice": json.loads(source)},
    "vllm_regex": lambda source, _: {"regex": source},
    "vllm_grammar": lambda source, _: {"grammar": source},
}
