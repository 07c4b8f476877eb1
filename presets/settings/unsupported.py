"""Fields that would change the output and that Tapster does not implement."""

from typing import Any

EMPTY: tuple[Any, ...] = (0, "", [], {})
_ONE = (*EMPTY, 1)

# Each with the values at which it changes nothing. A program that sends these relies on them.
REFUSED: dict[str, dict[str, tuple[Any, ...]]] = {
    "audio": {"audio": EMPTY, "modalities": (*EMPTY, ["text"])},
    "this older form; send pictures in images or multimodal_data": {"image_data": EMPTY},
    "this field": {
        **dict.fromkeys(("suffix", "n_indent", "reasoning_budget_message"), EMPTY),
        **dict.fromkeys(("grammar_lazy", "grammar_triggers", "guided_whitespace_pattern"), EMPTY),
        "t_max_predict_ms": (0, -1),
        "chat_template": EMPTY,
    },
}
# Frontends send these with every request, so a refusal would lock their users out.
WARNED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("guidance_scale", "num_beams", "length_penalty"), _ONE),
    "encoder_repetition_penalty": _ONE,
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"), EMPTY),
    **dict.fromkeys(("penalty_alpha", "repetition_decay", "token_healing"), EMPTY),
    **dict.fromkeys(("frmttriminc", "frmtrmblln", "frmtrmspch", "frmtadsnsp"), EMPTY),
    **dict.fromkeys(("use_story", "use_memory", "use_authors_note", "use_world_info"), EMPTY),
    **dict.fromkeys(("skew", "max_tokens_second"), EMPTY),
}
