"""Works out which kind of reuse is right for a model and its settings."""

from contextlib import ExitStack
from dataclasses import dataclass

from tapster.native.cache.pools.checkpoint import CheckpointPool
from tapster.native.cache.pools.editing import StateEditor
from tapster.native.cache.pools.pool import BLOCK_CELLS, Pool
from tapster.native.cache.pools.snapshot import SnapshotPool
from tapster.native.cache.pools.span import SpanPool
from tapster.native.errors import EngineError
from tapster.native.libllama.context import Context
from tapster.native.libllama.keys import KeyTurner
from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.loading.rotations import SelfTestFailed, learn_editor
from tapster.native.settings import ModelSettings

# Every shift in the pool rounds all keys to this type again.
_SHIFTABLE_KEY_TYPES = ("f32", "f16", "q8_0")
# Its window is a fixed chunk of positions, which a block of cells may straddle.
_CHUNKED_ATTENTION = ("llama4",)
# Turning keys is bound by the memory's speed.
_MOST_TURNING_THREADS = 4
_SAMPLE = "Lanterns swung above the harbour road."


@dataclass(frozen=True)
class Reuse:
    pool: Pool
    # Why the model's cells cannot be moved, if so.
    splice_ban: str | None
    edits_state: bool

    @property
    def description(self) -> str:
        if self.splice_ban:
            kind = "of prefixes" if self.pool.shares_blocks else "from checkpoints"
            return f"exact reuse {kind}, as {self.splice_ban}"
        return "splices, by editing saved state" if self.edits_state else "splices"


def _is_chunked(model: Model) -> bool:
    return model.architecture in _CHUNKED_ATTENTION and model.sliding_window > 0


def can_cut_anywhere(model: Model, settings: ModelSettings) -> bool:
    keeps_all_cells = not model.sliding_window or (settings.swa_full and not _is_chunked(model))
    return keeps_all_cells and not model.has_recurrent_state


def _shifts_in_the_pool(model: Model, context: Context, settings: ModelSettings) -> bool:
    scaling = settings.rope_scaling or model.setting("rope.scaling.type")
    gain = settings.yarn_attn_factor or float(model.setting("rope.scaling.attn_factor") or 1)
    # Under YaRN or LongRoPE, libllama would rescale the keys at every shift.
    is_rescaled = scaling == "yarn" or settings.yarn_ext_factor or gain != 1
    is_plain = model.has_plain_rope and context.can_shift and not is_rescaled
    return is_plain and settings.cache_type_k in _SHIFTABLE_KEY_TYPES


def _editor(
    model: Model,
    context: Context,
    vocabulary: Vocabulary,
    settings: ModelSettings,
    cleanup: ExitStack,
) -> StateEditor:
    # The self-test's positions would overrun a learned table.
    if not model.has_rope:
        raise SelfTestFailed("the model's position encoding is not RoPE")
    if _is_chunked(model):
        raise SelfTestFailed("the model has chunked attention")
    turner = KeyTurner(min(settings.threads or 1, _MOST_TURNING_THREADS))
    cleanup.callback(turner.close)
    tokens = vocabulary.tokenize(_SAMPLE)
    return learn_editor(
        context, tokens, turner, settings.cache_type_k, has_window=model.sliding_window > 0
    )


def choose_reuse(
    model: Model,
    context: Context,
    vocabulary: Vocabulary,
    settings: ModelSettings,
    ram: int,
    cleanup: ExitStack,
) -> Reuse:
    editor, ban, is_cut_anywhere = None, None, can_cut_anywhere(model, settings)
    if not (is_cut_anywhere and _shifts_in_the_pool(model, context, settings)):
        try:
            editor = _editor(model, context, vocabulary, settings, cleanup)
        except (SelfTestFailed, EngineError) as error:
            ban = str(error)
    pool: Pool
    if is_cut_anywhere:
        # Saving a sequence leaves out the cells behind its window.
        pool = SpanPool(context, min(BLOCK_CELLS, model.sliding_window or BLOCK_CELLS), editor)
    elif editor:
        pool = CheckpointPool(context, vocabulary, editor, model.sliding_window, ram // 2)
    else:
        pool = SnapshotPool(context, vocabulary, checkpoint_bytes=ram // 2)
    return Reuse(pool, ban, editor is not None)
