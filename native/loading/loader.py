"""Loads a model and builds the context and the cache around it."""

import hashlib
import logging
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tapster.native.backend import ReportProgress
from tapster.native.cache.cache import Cache
from tapster.native.cache.disk import Disk
from tapster.native.cache.pool import Pool
from tapster.native.cache.snapshot_pool import SnapshotPool
from tapster.native.cache.span_pool import BLOCK_CELLS, SpanPool, sequences_needed
from tapster.native.cache.store import Store
from tapster.native.errors import StartupError
from tapster.native.libllama import library
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.model import Model
from tapster.native.libllama.padding import FAST_BATCH, Padding
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.loading import hardware, reuse
from tapster.native.loading.hardware import MIB
from tapster.native.loading.hf_vocabulary import HfVocabulary
from tapster.native.loading.split_files import parts_of
from tapster.native.settings import CacheSettings, EngineSpec, ModelSettings

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 8192
# Raise it when what a cache file means changes.
_DISK_FORMAT = 1
_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5}
_FEWEST_BITS = 4.5
_SPEED_ONLY = {
    "rpc_servers",
    "threads",
    "threads_batch",
    "gpu_layers",
    "batch_size",
    "ubatch_size",
    "parallel",
}


@dataclass(frozen=True)
class Loaded:
    cache: Cache
    vocabulary: Vocabulary
    chat_template: str | None
    # Why the model's cells cannot be moved, if so.
    splice_ban: str | None


def load(spec: EngineSpec, cleanup: ExitStack, report: ReportProgress | None = None) -> Loaded:
    """Call it on the thread that will use the cache. `cleanup` frees everything."""
    path, settings, cache_settings = spec.path, spec.settings, spec.cache
    if settings.rpc_servers:
        library.add_rpc_servers(settings.rpc_servers)
    outline = Model(path, weights=False)
    vocabulary = HfVocabulary(outline, spec.tokenizer) if spec.tokenizer else Vocabulary(outline)
    # Other threads may still be counting tokens when the engine closes.
    weakref.finalize(vocabulary, outline.close).atexit = False
    context_size = _context_size(outline, settings)
    threads = settings.threads or hardware.default_threads()
    settings = settings.model_copy(update={"ctx_size": context_size, "threads": threads})
    model, context = _place(path, outline, settings, context_size, cleanup, report)

    ram_mib = cache_settings.ram_mib
    ram = hardware.default_ram_budget() if ram_mib is None else int(ram_mib * MIB)
    disk = _open_disk(spec.cache_folder, path, settings, cache_settings, cleanup)
    ban = reuse.splice_ban(model, context, settings)
    pool: Pool
    if reuse.checkpoint_reason(model, settings):
        pool = SnapshotPool(context, vocabulary, checkpoint_bytes=ram // 2)
        log.info("Cache: exact reuse from checkpoints, as %s.", ban)
    else:
        # Saving a sequence leaves out the cells behind its window.
        pool = SpanPool(context, min(BLOCK_CELLS, model.sliding_window or BLOCK_CELLS))
        log.info("Cache: %s.", f"exact reuse of prefixes, as {ban}" if ban else "splices")
    disk_mib = cache_settings.disk_mib if disk else 0
    log.info(
        "Cache mode %s; %d MiB of RAM, %d MiB of disk.", cache_settings.mode, ram / MIB, disk_mib
    )
    cache = Cache(pool, Store(ram, disk), context_size)
    return Loaded(cache, vocabulary, outline.metadata("tokenizer.chat_template"), ban)


def _context_size(outline: Model, settings: ModelSettings) -> int:
    trained = outline.number("context_length") or _DEFAULT_CONTEXT
    size = settings.ctx_size or min(trained, _DEFAULT_CONTEXT)
    if size > trained and not (settings.rope_scale or settings.rope_freq_scale):
        log.warning("The model was trained on %d tokens; longer chats may read badly.", trained)
    return size


def _place(
    path: Path,
    outline: Model,
    settings: ModelSettings,
    context_size: int,
    cleanup: ExitStack,
    report: ReportProgress | None,
) -> tuple[Model, Context]:
    footprint = _footprint(path, outline, settings, context_size)
    gpus = library.gpus()
    if not library.built_for_gpu() and settings.gpu_layers and (gpu := hardware.installed_gpu()):
        log.warning(
            "This machine has %s, but llama.cpp was built for the CPU only. The README's "
            "GPU section has the line that rebuilds it.",
            gpu,
        )
    total = footprint.layers + 1
    if settings.gpu_layers == "auto" or not gpus:
        layers = hardware.layers_that_fit(footprint, [gpu.free_bytes for gpu in gpus])
    else:
        layers = total if settings.gpu_layers == "all" else min(total, settings.gpu_layers)
    while True:
        try:
            with library.buffer_sizes() as sizes:
                placed = _allocate(path, layers, settings, context_size, cleanup, report)
            break
        except StartupError:
            # The footprint is an estimate.
            if settings.gpu_layers != "auto" or not layers:
                raise
            layers = layers * 3 // 4
    names = f" ({', '.join(gpu.name for gpu in gpus)})" if gpus else ""
    log.info("Layers on the GPU%s: %d of %d. Threads: %s.", names, layers, total, settings.threads)
    used = ", ".join(f"{name} {size:.0f} MiB" for name, size in sizes.items())
    log.info("Context: %d tokens. Memory: %s.", context_size, used)
    return placed


def _allocate(
    path: Path,
    layers: int,
    settings: ModelSettings,
    context_size: int,
    cleanup: ExitStack,
    report: ReportProgress | None,
) -> tuple[Model, Context]:
    with ExitStack() as attempt:
        model = Model(path, gpu_layers=layers, report=report)
        attempt.callback(model.close)
        if not model.writes_text:
            raise StartupError(f"{path} does not write text token by token. Use a chat model.")
        if not model.has_plain_rope and model.setting("rope.dimension_count") is None:
            _check_learned_positions(model, context_size)
        if reuse.checkpoint_reason(model, settings):
            cells, sequences, swa_full = context_size, settings.parallel, False
        else:
            cells, sequences = context_size + BLOCK_CELLS, sequences_needed(settings.parallel)
            swa_full = model.sliding_window > 0
        settings = settings.model_copy(update={"swa_full": swa_full})
        context = Context(model, settings, cells, sequences)
        attempt.callback(context.close)
        context.padding = _padding(model, layers, settings, context_size)
        # Pages the weights in, which the first request would otherwise wait for.
        context.decode([Slice(0, 0, np.zeros(2, np.int32), wants_logits=True)])
        context.clear()
        cleanup.push(attempt.pop_all())
    return model, context


def _padding(model: Model, layers: int, settings: ModelSettings, context: int) -> Padding | None:
    has_fast_kernel = (
        not layers
        and settings.flash_attn != "off"
        and settings.cache_type_k == settings.cache_type_v in ("f16", "f32")
        and min(settings.batch_size, settings.ubatch_size) >= FAST_BATCH
    )
    # Filler cannot be taken out of recurrent state, and a window keeps attention cheap anyway.
    if not has_fast_kernel or model.has_recurrent_state or model.sliding_window:
        return None
    depth, width = model.number("block_count") or 0, model.number("embedding_length") or 0
    return Padding(model.parameters, depth, width, context)


def _check_learned_positions(model: Model, context_size: int) -> None:
    trained = model.number("context_length") or context_size
    if context_size > trained and not model.has_recurrent_state:
        raise StartupError(f"This model has no position past {trained}. Lower --ctx-size.")


def _parts(path: Path) -> list[Path]:
    return [path.with_name(name) for name in parts_of(path.name)]


def _footprint(
    path: Path, outline: Model, settings: ModelSettings, context_size: int
) -> hardware.Footprint:
    layers = outline.number("block_count") or 1
    heads = outline.number("attention.head_count") or 32
    width = outline.number("embedding_length") or 0
    head_size = outline.number("attention.key_length") or width // heads
    values = layers * (outline.number("attention.head_count_kv") or heads) * head_size
    bits = sum(_BITS.get(t, _FEWEST_BITS) for t in (settings.cache_type_k, settings.cache_type_v))
    kv_bytes = int((context_size + BLOCK_CELLS) * values * bits / 8) if settings.kv_offload else 0
    return hardware.Footprint(layers, sum(part.stat().st_size for part in _parts(path)), kv_bytes)


def _open_disk(
    folder: Path | None,
    path: Path,
    settings: ModelSettings,
    cache_settings: CacheSettings,
    cleanup: ExitStack,
) -> Disk | None:
    if folder is None or not cache_settings.disk_mib:
        return None
    files = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in _parts(path)]
    matters = settings.model_dump(include=ModelSettings.model_fields.keys() - _SPEED_ONLY)
    identity = (_DISK_FORMAT, library.VERSION, files, matters)
    fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    try:
        disk = Disk(folder, fingerprint, int(cache_settings.disk_mib * MIB))
    except OSError as error:
        log.warning("The disk cache is off: %s. Choose a writable --data-dir to have it.", error)
        return None
    cleanup.callback(disk.close)
    return disk
