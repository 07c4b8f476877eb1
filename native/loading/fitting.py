"""Fits a model to this machine, by having llama.cpp measure each placement that is considered."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tapster.native.errors import BadSetup
from tapster.native.key_overrides import by_key
from tapster.native.libllama import devices, library
from tapster.native.libllama.breakdown import Unmeasurable
from tapster.native.libllama.context import Context
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.model import Model, Weights, not_a_model
from tapster.native.loading import hardware
from tapster.native.loading.allocation import allocate
from tapster.native.loading.cgroups import ram_limit
from tapster.native.loading.drafting import SEPARATE_HEADS, open_drafter
from tapster.native.loading.estimate import Estimate
from tapster.native.loading.placement import (
    USUAL_CONTEXT,
    Budget,
    Chosen,
    ModelShape,
    Placer,
    as_chosen,
)
from tapster.native.memory import MIB, USUAL_PARALLEL, Fit, MemoryUse, Placement
from tapster.native.settings import EngineSpec, ModelSettings
from tapster.native.speculation.drafter import Drafter

log = logging.getLogger(__name__)

# Left for the system, the server and the frontend.
_RAM_MARGIN = 1024 * MIB
# A guess at what a projector computes in, since libmtmd tells that only to C++.
_PROJECTOR_WORK = 512 * MIB
_LEAST_CACHE_RAM = 1024 * MIB
# Spare cells take no more than this part of a GPU's margin.
_SPARE_PART = 8
# Of what a GPU could not hold after all.
_RETRIED_SHARE = 0.85


def open_outline(spec: EngineSpec) -> Model:
    """Loads the library, and of the model only its vocabulary and metadata."""
    library.load(spec.library)
    outline = Model(spec.path, overrides=by_key(spec.settings.override_kv))
    outline.overrides = by_key(spec.settings.override_kv, outline.architecture)
    if outline.architecture in SEPARATE_HEADS:
        outline.close()
        raise not_a_model(spec.path, "a draft head, which only speeds another model up")
    return outline


def choose_gpus(settings: ModelSettings) -> list[Gpu]:
    """In llama.cpp's order, which puts RPC servers first."""
    if [name.lower() for name in settings.device] == ["none"]:
        return []
    remote = [gpu for endpoint in settings.rpc_servers for gpu in devices.connect(endpoint)]
    local = devices.local_gpus()
    gpus = [*remote, *devices.preferred(local)]
    if settings.device:
        known = {gpu.name.lower(): gpu for gpu in (*remote, *local)}
        if unknown := [name for name in settings.device if name.lower() not in known]:
            names = ", ".join(gpu.name for gpu in known.values()) or "no GPU"
            raise BadSetup(f"--device names {unknown[0]}, but llama.cpp sees {names}.")
        gpus = [known[name.lower()] for name in settings.device]
    if gpus and settings.main_gpu >= len(gpus):
        raise BadSetup(
            f"--main-gpu is {settings.main_gpu}, but the GPUs count from 0 to {len(gpus) - 1}."
        )
    return gpus[settings.main_gpu :][:1] if settings.split_mode == "none" else gpus


def _split_mode(settings: ModelSettings, gpus: Sequence[Gpu]) -> str:
    if settings.split_mode == "row" and (unable := [g for g in gpus if not devices.splits_rows(g)]):
        log.warning("llama.cpp cannot split rows on %s, so it splits layers.", unable[0].backend)
        return "layer"
    return settings.split_mode


def _for_each(values: Sequence[float], gpus: Sequence[Gpu]) -> list[int]:
    """MiB as bytes. The last value also stands for the GPUs after it."""
    return [int(values[min(n, len(values) - 1)] * MIB) for n in range(len(gpus))]


class Fitter:
    def __init__(self, spec: EngineSpec, outline: Model, gpus: Sequence[Gpu]) -> None:
        self._spec, self._outline, self._gpus = spec, outline, gpus
        threads = spec.settings.threads or hardware.default_threads()
        update = {"threads": threads, "split_mode": _split_mode(spec.settings, gpus)}
        self.settings = settings = spec.settings.model_copy(update=update)
        self.shape = ModelShape(
            layers=(outline.number("block_count") or 1) + 1,
            trained_context=outline.number("context_length") or USUAL_CONTEXT,
            has_experts=bool(outline.number("expert_count")),
        )
        stated = _for_each(settings.gpu_memory, gpus) if settings.gpu_memory else []
        self._free = tuple(stated or (gpu.free_bytes for gpu in gpus))
        asked = spec.cache.ram_mib
        self._cache_ram = hardware.default_ram_budget() if asked is None else int(asked * MIB)
        self._margins = _for_each(settings.fit_target or (0,), gpus)
        self._ram_free = spec.ram_free_bytes or hardware.free_ram()
        self._budget = self._first_budget()
        self._measure: Callable[[Placement], MemoryUse] = self._counted

    def weights(self, placement: Placement, *, is_simulated: bool = False) -> Weights:
        outline, overrides = self._outline, dict(self._outline.overrides)
        if is_simulated:
            # A large tokenizer takes ten times as long to load as all the rest.
            overrides["tokenizer.ggml.model"] = "none"
            overrides[f"{outline.architecture}.vocab_size"] = outline.vocabulary_size
        return Weights(self.settings, self._gpus, placement, is_simulated, overrides)

    def measure(self, placement: Placement) -> MemoryUse:
        return self._simulate(placement)[0]

    def _simulate(self, placement: Placement) -> tuple[MemoryUse, int]:
        """Also gives the pool's cells."""
        with ExitStack() as cleanup:
            weights = self.weights(placement, is_simulated=True)
            model, context = allocate(self._spec.path, weights, cleanup)
            drafter = open_drafter(model, context, weights, cleanup)
            return self.memory_use(context, drafter), context.cells

    def _counted(self, placement: Placement) -> MemoryUse:
        """The pool's spare cells come out of the margin, so that they shorten no context."""
        use, cells = self._simulate(placement)
        spare = (cells - placement.context) / cells
        gpus = (
            replace(used, kv=used.kv - min(math.ceil(spare * used.kv), margin // _SPARE_PART))
            for used, margin in zip(use.gpus, self._margins, strict=True)
        )
        return replace(use, gpus=tuple(gpus))

    def memory_use(self, context: Context, drafter: Drafter | None) -> MemoryUse:
        use = context.memory_use(self._gpus)
        return use + drafter.memory_use(self._gpus) if drafter else use

    def place(self) -> Placement:
        chosen = self._chosen()
        if self._is_unfitted:
            placement = as_chosen(self.shape, chosen, self._budget)
            return replace(placement, parallel=chosen.parallel or USUAL_PARALLEL)
        try:
            return Placer(self.shape, chosen, self._budget, self._measure).place()
        except Unmeasurable as error:
            log.warning("This llama.cpp cannot say what fits, as %s. Tapster plays safe.", error)
            self._measure = Estimate(self._spec.path, self._outline, self.settings).measure
            return self.place()

    @property
    def _is_unfitted(self) -> bool:
        """These modes spread each layer over all GPUs, and llama.cpp's own fit leaves them too."""
        return bool(self._gpus) and self.settings.split_mode in ("row", "tensor")

    def smaller(self, failed: Placement) -> Placement:
        """It is the same again if nothing more may give way."""
        if self._is_unfitted:
            return failed
        rooms = zip(self._budget.gpus, self._measure(failed).gpus, strict=True)
        gpus = tuple(min(room, int(_RETRIED_SHARE * used.total)) for room, used in rooms)
        self._budget = replace(self._budget, gpus=gpus)
        return self.place()

    def _chosen(self) -> Chosen:
        settings, blocks = self.settings, self.shape.layers - 1
        named = {"auto": None, "all": self.shape.layers}
        layers = settings.gpu_layers
        split = (*settings.tensor_split, *[0.0] * len(self._gpus))[: len(self._gpus)]
        experts = blocks if settings.cpu_moe else min(blocks, settings.n_cpu_moe)
        places_tensors = experts or settings.override_tensor
        return Chosen(
            context=settings.ctx_size,
            gpu_layers=named[layers] if isinstance(layers, str) else layers,
            split=split if len(split) > 1 and any(split) else (),
            cpu_experts=frozenset(range(experts if self.shape.has_experts else 0))
            if places_tensors
            else None,
            parallel=settings.parallel,
        )

    def _first_budget(self) -> Budget:
        # llama.cpp does not measure adapters. They go where the layers go.
        adapters = sum(adapter.path.stat().st_size for adapter in self._spec.adapters)
        gpus = [
            free - margin - adapters * free // max(1, sum(self._free))
            for free, margin in zip(self._free, self._margins, strict=True)
        ]
        ram = self._ram_free - self._cache_ram - _RAM_MARGIN
        if projector := self._spec.projector:
            size = projector.path.stat().st_size + _PROJECTOR_WORK
            if gpus and projector.may_use_gpu:
                gpus[0] -= size
            else:
                ram -= size
        shared = frozenset(number for number, gpu in enumerate(self._gpus) if gpu.shares_ram)
        return Budget(tuple(max(0, room) for room in gpus), ram - (0 if gpus else adapters), shared)

    def _cache_ram_beside(self, use: MemoryUse | None) -> int:
        """Chats that pushed the model out of RAM would cost more time than they save."""
        if use is None or self._spec.cache.ram_mib is not None:
            return self._cache_ram
        left = self._cache_ram + self._budget.ram - self._budget.in_ram(use)
        return min(self._cache_ram, max(_LEAST_CACHE_RAM, left))

    def describe(self, placement: Placement, use: MemoryUse | None) -> Fit:
        names = tuple(f"{gpu.name} ({gpu.description})" for gpu in self._gpus)
        ram = f"{ram_limit() / MIB:.0f} MiB of RAM"
        machine = f"{devices.cpu_description()}, {self.settings.threads} threads, {ram}"
        cache_ram = self._cache_ram_beside(use)
        return Fit(
            placement,
            self.shape.layers,
            names,
            self._free,
            use,
            cache_ram,
            machine,
            self._ram_free,
            self._budget.in_ram(use) if use else 0,
        )


def dry_run(spec: EngineSpec) -> Fit:
    """Allocates nothing. For stated GPUs that this machine lacks, the CPU stands in."""
    outline, stated = open_outline(spec), len(spec.settings.gpu_memory)
    gpus = choose_gpus(spec.settings)
    if stated > len(gpus):
        stand_ins = devices.connect(devices.serve_stand_ins(stated))
        gpus = [
            replace(gpu, name=f"GPU{n}", description="stated") for n, gpu in enumerate(stand_ins)
        ]
    fitter = Fitter(spec, outline, gpus[: stated or None])
    placement = fitter.place()
    try:
        return fitter.describe(placement, fitter.measure(placement))
    except Unmeasurable:
        return fitter.describe(placement, None)
