"""Opens a model and its context at a placement, for real or only to be measured."""

from contextlib import ExitStack
from pathlib import Path

from tapster.native.backend import ReportProgress
from tapster.native.cache.pools.span import sequences_needed
from tapster.native.errors import StartupError
from tapster.native.libllama.context import Context
from tapster.native.libllama.model import Model, Weights
from tapster.native.libllama.padding import FAST_BATCH, Padding
from tapster.native.loading import reuse

_OVERLAPPED_PARTS = 4


def allocate(
    path: Path, weights: Weights, cleanup: ExitStack, report: ReportProgress | None = None
) -> tuple[Model, Context]:
    settings, placement = weights.settings, weights.placement
    size = placement.context
    model = Model(path, weights, report)
    cleanup.callback(model.close)
    if not model.writes_text:
        raise StartupError(
            f"{path} does not write text token by token. Use a chat model. An embedding model "
            "goes after --embedding-model."
        )
    if size > (_longest_position(model) or size):
        raise StartupError(
            f"This model has no position past {_longest_position(model)}. Lower --ctx-size."
        )
    if not reuse.can_cut_anywhere(model, settings):
        # The last sequence is for saving and restoring.
        cells, sequences, swa_full = size, placement.parallel + 1, False
    else:
        cells = size + reuse.spare_cells(placement, settings)
        sequences, swa_full = sequences_needed(placement.parallel), model.sliding_window > 0
    batch = _batch_size(model, weights, swa_full=swa_full)
    update = {"swa_full": swa_full, "ctx_size": size, "batch_size": batch}
    settings = settings.model_copy(update=update)
    context = Context(model, settings, cells, sequences)
    cleanup.callback(context.close)
    context.padding = _padding(model, context, weights)
    return model, context


def _batch_size(model: Model, weights: Weights, *, swa_full: bool) -> int:
    settings = weights.settings
    # GPUs work at the same time only on the parts of one batch.
    overlaps = sum(map(bool, weights.placement.layers)) > 1 and settings.split_mode == "layer"
    batch = settings.batch_size or settings.ubatch_size * (_OVERLAPPED_PARTS if overlaps else 1)
    # A later part may overwrite cells that have left the window, and are yet to be kept.
    keeps_window = model.sliding_window and (swa_full or not overlaps)
    return min(batch, settings.ubatch_size) if keeps_window else batch


def _longest_position(model: Model) -> int | None:
    """Only a model that has learned a table of positions has a last one."""
    has_rope = model.has_plain_rope or model.setting("rope.dimension_count") is not None
    return None if has_rope or model.has_recurrent_state else model.number("context_length")


def _padding(model: Model, context: Context, weights: Weights) -> Padding | None:
    settings, placement = weights.settings, weights.placement
    has_fast_kernel = (
        not any(placement.layers)
        and settings.flash_attn != "off"
        and settings.cache_type_k == settings.cache_type_v in ("f16", "f32")
        and context.step_size >= FAST_BATCH
    )
    # Filler cannot be taken out of recurrent state, and a window keeps attention cheap anyway.
    if not has_fast_kernel or model.has_recurrent_state or model.sliding_window:
        return None
    depth, width = model.number("block_count") or 0, model.number("embedding_length") or 0
    return Padding(model.parameters, depth, width, placement.context)
