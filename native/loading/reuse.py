"""Works out which kind of reuse is right for a model and its settings."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from tapster.native.cache.planning.costs import CellSizes
from tapster.native.cache.pools.checkpoint import CheckpointPool
from tapster.native.cache.pools.editing import StateEditor
from tapster.native.cache.pools.moving import Mover
from tapster.native.cache.pools.pool import BLOCK_CELLS, Pool
from tapster.native.cache.pools.snapshot import SnapshotPool
from tapster.native.cache.pools.span import SpanPool
from tapster.native.errors import EngineError
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.loading.lone_tokens import SelfTestFailed, learn_layout
from tapster.native.loading.rotations import learn_rotations
from tapster.native.loading.self_test import SelfTest, tolerance
from tapster.native.memory import Placement
from tapster.native.settings import ModelSettings

# Every shift in the pool rounds all keys to this type again.
_SHIFTABLE_KEY_TYPES = ("f32", "f16", "q8_0")
# Its window is a fixed chunk of positions, which a block of cells may straddle.
_CHUNKED_ATTENTION = ("llama4",)
# Turning keys is bound by the memory's speed.
_MOST_TURNING_THREADS = 4
_SAMPLE = "Lanterns swung above the harbour road."
_TOKENS = 4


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


def spare_cells(placement: Placement, settings: ModelSettings) -> int:
    """A slice heals beside its old cells, and each slice sends the GPU the experts from RAM."""
    uploads = placement.cpu_experts and any(placement.layers)
    return max(BLOCK_CELLS, settings.ubatch_size) if uploads else BLOCK_CELLS


def _editor(
    model: Model,
    context: Context,
    vocabulary: Vocabulary,
    settings: ModelSettings,
    cleanup: ExitStack,
) -> StateEditor | None:
    """None if libllama moves the cells rightly itself, which needs no copy."""
    # The self-test's positions would overrun a learned table.
    if not model.has_rope:
        raise SelfTestFailed("the model's position encoding is not RoPE")
    if _is_chunked(model):
        raise SelfTestFailed("the model has chunked attention")
    tokens, key_type = vocabulary.tokenize(_SAMPLE), settings.cache_type_k
    layout = learn_layout(context, tokens[0], caches=2 if model.sliding_window else 1)
    test = SelfTest(context, layout, tokens[-_TOKENS:], key_type)
    can_shift = model.has_plain_rope and context.can_shift and key_type in _SHIFTABLE_KEY_TYPES
    if can_shift and can_cut_anywhere(model, settings):
        with suppress(SelfTestFailed):
            test.check_shift()
            return None
    # The engine's own thread restores meanwhile.
    threads = min(max(1, (settings.threads or 1) - 1), _MOST_TURNING_THREADS)
    mover = Mover(threads, context.meters.turn)
    cleanup.callback(mover.close)
    rotations = learn_rotations(context, layout, tokens[:_TOKENS], tolerance(key_type))
    editor = StateEditor(layout, rotations, mover, layout.parse(context.save(0)))
    test.check_editor(editor)
    return editor


def _cell_sizes(context: Context, window: int) -> CellSizes:
    sizes = []
    for position in range(2):
        context.decode([Slice(0, position, np.zeros(1, np.int32))])
        sizes.append((context.saved_size(0), context.saved_size(0, partial=True)))
    context.clear()
    (whole, partial), (more_whole, more_partial) = sizes
    windowed = more_partial - partial if window else 0
    return CellSizes(more_whole - whole - windowed, windowed, window, 2 * partial - more_partial)


def choose_reuse(
    model: Model,
    context: Context,
    vocabulary: Vocabulary,
    settings: ModelSettings,
    placement: Placement,
    ram: int,
    cleanup: ExitStack,
) -> Reuse:
    editor, ban, window = None, None, model.sliding_window
    try:
        editor = _editor(model, context, vocabulary, settings, cleanup)
    except (SelfTestFailed, EngineError) as error:
        ban = str(error)
        context.clear()
    pool: Pool
    if is_cut_anywhere := can_cut_anywhere(model, settings):
        # Saving a sequence leaves out the cells behind its window.
        block = min(BLOCK_CELLS, window or BLOCK_CELLS)
        pool = SpanPool(context, block, spare_cells(placement, settings), editor)
    elif editor:
        pool = CheckpointPool(context, vocabulary, editor, window, ram)
    else:
        pool = SnapshotPool(context, vocabulary, checkpoint_bytes=ram // 2)
    pool.sizes = _cell_sizes(context, 0 if is_cut_anywhere else window)
    return Reuse(pool, ban, editor is not None)
