"""Loads a model, and builds the context and the cache around it."""

import logging
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from tapster.native.backend import ReportProgress
from tapster.native.cache.cache import Cache
from tapster.native.cache.disk.file_names import AUDIT_SUFFIX
from tapster.native.cache.disk.folder import Disk
from tapster.native.cache.planning.changes.outline import Outliner
from tapster.native.cache.store import Store
from tapster.native.errors import OutOfGpuMemory
from tapster.native.fidelity.audit import STOPPED, Audit
from tapster.native.libllama.breakdown import Unmeasurable
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.loading import hardware
from tapster.native.loading.allocation import allocate
from tapster.native.loading.drafting import open_drafter
from tapster.native.loading.fitting import Fitter, choose_gpus, open_outline
from tapster.native.loading.hf_vocabulary import HfVocabulary
from tapster.native.loading.identity import file_identity, fingerprint
from tapster.native.loading.reuse import choose_reuse
from tapster.native.loading.seeing import open_gallery
from tapster.native.memory import MIB, Fit, Placement
from tapster.native.settings import EngineSpec, ModelSettings
from tapster.native.speculation.drafter import Drafter

log = logging.getLogger(__name__)

_SAMPLING_KEYS = (
    *("sequence", "top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold", "temp"),
    *("penalty_last_n", "penalty_repeat", "mirostat", "mirostat_tau", "mirostat_eta"),
)


@dataclass(frozen=True)
class Loaded:
    cache: Cache
    vocabulary: Vocabulary
    chat_template: str | None
    # Why the model's cells cannot be moved, if so.
    splice_ban: str | None
    audit: Audit
    fit: Fit
    sampling: tuple[tuple[str, str], ...]
    drafter: Drafter | None


def load(spec: EngineSpec, cleanup: ExitStack, report: ReportProgress | None = None) -> Loaded:
    """Call it on the thread that will use the cache. `cleanup` frees everything."""
    outline = open_outline(spec)
    vocabulary = HfVocabulary(outline, spec.tokenizer) if spec.tokenizer else Vocabulary(outline)
    # Other threads may still be counting tokens when the engine closes.
    weakref.finalize(vocabulary, outline.close).atexit = False
    gpus = choose_gpus(spec.settings)
    _try_remote(gpus, spec.settings)
    fitter = Fitter(spec, outline, gpus)
    identity = file_identity(spec.path)
    identity += tuple(file_identity(adapter.path) for adapter in spec.adapters)
    placement, model, context, drafter = _load_weights(spec, fitter, cleanup, report)
    use = None
    with suppress(Unmeasurable):
        use = fitter.memory_use(context, drafter)
    fit = fitter.describe(placement, use)
    _announce(fit, fitter)

    ram = fit.cache_ram
    reuse = choose_reuse(model, context, vocabulary, fitter.settings, placement, ram, cleanup)
    log.info("Cache: %s.", reuse.description)
    if spec.projector:
        gpu = gpus[0] if any(placement.layers) else None
        reuse.pool.gallery = open_gallery(
            spec.projector, model, gpu, fitter.settings, context.step_size, cleanup
        )
    name = fingerprint(spec, identity, _is_stretched(model, context), type(reuse.pool).__name__)
    disk = _open_disk(spec, name, cleanup)
    disk_mib = spec.cache.disk_mib if disk else 0
    log.info("Cache mode %s; %d MiB of RAM, %d MiB of disk.", spec.cache.mode, ram / MIB, disk_mib)
    record = spec.cache_folder / f"{name}{AUDIT_SUFFIX}" if disk and spec.cache_folder else None
    audit = Audit(record, needs_check=reuse.edits_state)
    if audit.ban == STOPPED:
        log.warning("Tapster moves no text, as %s. --clear-cache starts anew.", STOPPED)
    outliner = Outliner(vocabulary.piece, vocabulary.endings)
    cache = Cache(reuse.pool, Store(ram, disk, reuse.pool.compact), placement.context, outliner)
    template = outline.metadata("tokenizer.chat_template")
    return Loaded(
        cache, vocabulary, template, reuse.splice_ban, audit, fit, _sampling(outline), drafter
    )


def _try_remote(gpus: list[Gpu], settings: ModelSettings) -> None:
    """An RPC server runs a build of its own, which the choice of ours has not tried."""
    for gpu in gpus:
        if gpu.is_remote:
            # Imported late, as the GGUF writer is slow to load.
            from tapster.native.trial.devices import try_device

            try_device(gpu, settings)


def _sampling(outline: Model) -> tuple[tuple[str, str], ...]:
    values = ((key, outline.metadata(f"general.sampling.{key}")) for key in _SAMPLING_KEYS)
    return tuple((key, value) for key, value in values if value)


def _load_weights(
    spec: EngineSpec, fitter: Fitter, cleanup: ExitStack, report: ReportProgress | None
) -> tuple[Placement, Model, Context, Drafter | None]:
    placement = fitter.place()
    while True:
        try:
            with ExitStack() as attempt:
                weights = fitter.weights(placement)
                model, context = allocate(spec.path, weights, attempt, report)
                for adapter in spec.adapters:
                    model.load_adapter(adapter.path)
                drafter = open_drafter(model, context, weights, attempt)
                # Pages the weights in, which the first request would otherwise wait for.
                context.decode([Slice(0, 0, np.zeros(2, np.int32), wants_logits=True)])
                context.clear()
                cleanup.push(attempt.pop_all())
            return placement, model, context, drafter
        except OutOfGpuMemory:
            # Another program may have taken memory since it was measured.
            if (smaller := fitter.smaller(placement)) == placement:
                raise
            log.warning("The GPU ran out of memory, so Tapster tries again with less on it.")
            placement = smaller


def _announce(fit: Fit, fitter: Fitter) -> None:
    settings, trained = fitter.settings, fitter.shape.trained_context
    for line in fit.lines():
        log.info("%s", line)
    if fit.warning:
        log.warning("%s", fit.warning)
    log.info("Threads: %s.", settings.threads)
    wants_gpu = settings.gpu_layers != 0 and not settings.device
    if wants_gpu and not fit.gpu_names and (gpu := hardware.installed_gpu()):
        log.warning(
            "This machine has %s, but this build of llama.cpp cannot use it, so replies will be "
            "slow. --llama-build chooses another build; see docs/install.md.",
            gpu,
        )
    if fit.placement.context > trained and not (settings.rope_scale or settings.rope_freq_scale):
        log.warning("The model was trained on %d tokens; longer chats may read badly.", trained)


def _is_stretched(model: Model, context: Context) -> bool:
    """LongRoPE turns keys differently in a long context. Otherwise cells suit any size."""
    return context.cells > (model.number("rope.scaling.original_context_length") or context.cells)


def _open_disk(spec: EngineSpec, name: str, cleanup: ExitStack) -> Disk | None:
    if spec.cache_folder is None or not spec.cache.disk_mib:
        return None
    try:
        disk = Disk(spec.cache_folder, name, int(spec.cache.disk_mib * MIB))
    except OSError as error:
        log.warning("The disk cache is off: %s. Choose a writable --data-dir to have it.", error)
        return None
    cleanup.callback(disk.close)
    return disk
