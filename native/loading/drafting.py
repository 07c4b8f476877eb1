"""Opens the draft model or the MTP head, for real or only to be measured."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from tapster.native.errors import StartupError
from tapster.native.libllama.context import Context
from tapster.native.libllama.head import Head
from tapster.native.libllama.model import Model, Weights
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.memory import Placement
from tapster.native.settings import ModelSettings
from tapster.native.speculation.draft_model import DraftModel
from tapster.native.speculation.drafter import DRAFT_CELLS, Drafter
from tapster.native.speculation.mtp import MtpDrafter

log = logging.getLogger(__name__)

# These are trained on one model's hidden states, and each is driven in a way of its own.
SEPARATE_HEADS = ("eagle3", "dflash", "gemma4-assistant")
# Models of one family pad their vocabularies differently, and rename a few control tokens.
_MOST_DIFFERING_TOKENS = 512
# A small model's step takes longer than its size says.
_LEAST_COST = 0.04
_BATCH = 256


def open_drafter(
    model: Model, context: Context, weights: Weights, cleanup: ExitStack
) -> Drafter | None:
    """A drafter changes no answer, so one that cannot be used is no reason to stop."""
    settings = weights.settings
    if settings.speculate == "off" or not settings.draft_max:
        return None
    try:
        with ExitStack() as attempt:
            open_one = _open_head if settings.speculate == "mtp" else _open_draft_model
            drafter = open_one(model, context, weights, attempt)
            cleanup.push(attempt.pop_all())
    except StartupError as error:
        if not weights.is_simulated:
            log.warning("%s Tapster drafts only by looking text up.", error)
        return None
    return drafter


def _open_head(model: Model, context: Context, weights: Weights, cleanup: ExitStack) -> Drafter:
    if not model.number("nextn_predict_layers"):
        raise StartupError("This model's file has no MTP head.")
    head = Head(model, context, weights.settings, DRAFT_CELLS)
    cleanup.callback(head.close)
    return MtpDrafter(head)


def _open_draft_model(
    model: Model, _: Context, weights: Weights, cleanup: ExitStack
) -> Drafter | None:
    settings = weights.settings
    if not settings.model_draft:
        return None
    path = Path(settings.model_draft)
    small = Model(path, _draft_weights(path, weights))
    cleanup.callback(small.close)
    if small.has_recurrent_state or not small.writes_text:
        raise StartupError(f"{path} cannot be a draft model, as it cannot take a token back.")
    shared = _shared_tokens(model, small, path, is_checked=not weights.is_simulated)
    own = ModelSettings(
        threads=settings.threads,
        threads_batch=settings.threads_batch,
        flash_attn=settings.flash_attn,
        batch_size=_BATCH,
        ubatch_size=_BATCH,
        draft_max=0,
    )
    small_context = Context(small, own, DRAFT_CELLS, 1)
    cleanup.callback(small_context.close)
    return DraftModel(small_context, _LEAST_COST + small.parameters / model.parameters, shared)


def _draft_weights(path: Path, weights: Weights) -> Weights:
    """All on the first GPU that the model uses, since a slow drafter is no use."""
    with closing(Model(path)) as outline:
        if outline.architecture in SEPARATE_HEADS:
            raise StartupError(
                f"{path} is a draft head of the kind {outline.architecture}, which Tapster cannot "
                "run."
            )
        layers = (outline.number("block_count") or 0) + 1
    wanted = weights.settings.gpu_layers_draft
    count = min(layers, wanted) if isinstance(wanted, int) else layers
    used = [number for number, held in enumerate(weights.placement.layers) if held][:1]
    placed = tuple(count if number in used else 0 for number in range(len(weights.gpus)))
    plain = weights.settings.model_copy(update={"override_tensor": (), "split_mode": "layer"})
    return replace(weights, settings=plain, placement=Placement(DRAFT_CELLS, placed), overrides={})


def _shared_tokens(model: Model, small: Model, path: Path, *, is_checked: bool) -> int:
    sizes = model.vocabulary_size, small.vocabulary_size
    differing = max(sizes) - min(sizes)
    if is_checked:
        ours, theirs = Vocabulary(model), Vocabulary(small)
        differing += sum(ours.piece(t) != theirs.piece(t) for t in range(min(sizes)))
    if differing > min(_MOST_DIFFERING_TOKENS, min(sizes) // 8):
        raise StartupError(
            f"{path} cannot draft for this model, as their vocabularies differ in {differing} "
            "tokens."
        )
    return min(sizes)
