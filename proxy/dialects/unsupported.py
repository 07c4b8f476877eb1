"""Fields that would change the output and that Tapster does not implement."""

from typing import Any

from tapster.native.errors import RequestError
from tapster.native.warn_once import warn_once
from tapster.proxy.body import Json

_EMPTY: tuple[Any, ...] = (0, "", [], {})
_ONE = (*_EMPTY, 1)

# Each with the values at which it changes nothing. A program that sends these relies on them.
REFUSED: dict[str, dict[str, tuple[Any, ...]]] = {
    "constrained output": {
        **dict.fromkeys(("grammar", "grammar_string", "json_schema", "regex", "choice"), _EMPTY),
        **{f"guided_{kind}": _EMPTY for kind in ("grammar", "json", "regex", "choice")},
        "response_format": (*_EMPTY, {"type": "text"}),
    },
    "tool calls": {
        **dict.fromkeys(("tools", "functions"), _EMPTY),
        **dict.fromkeys(("tool_choice", "function_call"), (*_EMPTY, "none", "auto")),
    },
    "several replies to one request": dict.fromkeys(("n", "n_cmpl", "best_of"), (1,)),
    "images or audio": {
        **dict.fromkeys(("images", "image_data", "audio"), _EMPTY),
        "modalities": (*_EMPTY, ["text"]),
    },
    "LoRA adapters": {"lora": _EMPTY},
    "this field": {
        **dict.fromkeys(("echo", "suffix", "n_indent", "response_fields"), _EMPTY),
        "post_sampling_probs": _EMPTY,
        "t_max_predict_ms": (0, -1),
        "add_generation_prompt": (True,),
        "chat_template": _EMPTY,
    },
}
# Frontends send these with every request, so a refusal would lock their users out.
WARNED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tfs", "tfs_z", "rep_pen_slope", "guidance_scale", "num_beams"), _ONE),
    **dict.fromkeys(("length_penalty", "encoder_repetition_penalty"), _ONE),
    **dict.fromkeys(
        ("top_a", "smoothing_factor", "skew", "banned_strings", "banned_tokens"), _EMPTY
    ),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), _EMPTY),
    **dict.fromkeys(("penalty_alpha", "repetition_decay", "token_healing"), _EMPTY),
    **dict.fromkeys(("frmttriminc", "frmtrmblln", "frmtrmspch", "frmtadsnsp"), _EMPTY),
    **dict.fromkeys(("use_story", "use_memory", "use_authors_note", "use_world_info"), _EMPTY),
    "max_tokens_second": _EMPTY,
}


def check_unsupported(body: Json) -> None:
    for feature, fields in REFUSED.items():
        for name, neutral in fields.items():
            if name in body and body[name] not in neutral:
                raise RequestError(f"Tapster does not support {feature}", name)
    for name, neutral in WARNED.items():
        if name in body and body[name] not in neutral:
            warn_once(f"Requests set {name}, which Tapster does not support. It has no effect.")
