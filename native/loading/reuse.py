"""Works out which kind of reuse is right for a model and its settings."""

from tapster.native.libllama.context import Context
from tapster.native.libllama.model import Model
from tapster.native.settings import ModelSettings

# Every shift rounds all keys to this type again.
_SHIFTABLE_KEY_TYPES = ("f32", "f16", "q8_0")
# Its window is a fixed chunk of positions, which a block of cells may straddle.
_CHUNKED_ATTENTION = ("llama4",)


def checkpoint_reason(model: Model, settings: ModelSettings) -> str | None:
    """Why the model can go back only to checkpoints, if so."""
    if model.has_recurrent_state:
        return "the model has recurrent state"
    if model.architecture in _CHUNKED_ATTENTION and model.sliding_window:
        return "the model has chunked attention"
    if model.sliding_window and not settings.swa_full:
        return "the model has a sliding window and --swa-full is off"
    return None


def splice_ban(model: Model, context: Context, settings: ModelSettings) -> str | None:
    """Why cells must keep their positions, if so."""
    if reason := checkpoint_reason(model, settings):
        return reason
    if not (model.has_plain_rope and context.can_shift):
        return "the model's position encoding cannot be shifted"
    scaling = settings.rope_scaling or model.setting("rope.scaling.type")
    gain = settings.yarn_attn_factor or float(model.setting("rope.scaling.attn_factor") or 1)
    if scaling == "yarn" or settings.yarn_ext_factor or gain != 1:
        return "every shift would rescale the keys under YaRN or LongRoPE"
    if settings.cache_type_k not in _SHIFTABLE_KEY_TYPES:
        return f"{settings.cache_type_k} keys are too coarse to shift"
    return None
