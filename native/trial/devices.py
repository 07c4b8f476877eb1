"""Runs the trial's model on one device, in a batch and token by token."""

import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np

from tapster.native.errors import BadSetup, StartupError
from tapster.native.libllama import devices, library
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.model import Model, Weights
from tapster.native.loading.fitting import choose_gpus
from tapster.native.memory import Placement
from tapster.native.settings import ModelSettings
from tapster.native.trial.model import LAYERS, WIDTH, Floats, TrialModel

# Back ends change kernels with the size of a step: at 2, 4, 8, 32 and 64 tokens.
_STEPS = (70, 6, 1, 1, 1)
TOKENS = np.random.default_rng(1).integers(WIDTH, size=sum(_STEPS), dtype=np.int32)
# As a share of the logits' size. Rounding gives about 0.02, and one wrong matrix over 0.25.
MOST_ERROR = 0.15

trial_model = cache(TrialModel)


def _own_gpus(settings: ModelSettings) -> list[Gpu]:
    """Those that will be used. No RPC server is asked, since another model may be holding it."""
    if not settings.rpc_servers:
        return choose_gpus(settings)
    named, local = {name.lower() for name in settings.device}, devices.local_gpus()
    return [g for g in local if g.name.lower() in named] if named else devices.preferred(local)


def errors_by_step(logits: Floats, expected: Floats) -> list[float]:
    cuts = np.cumsum(_STEPS)[:-1]
    return [
        float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
        for got, wanted in zip(np.split(logits, cuts), np.split(expected, cuts), strict=True)
    ]


def _written(cleanup: ExitStack) -> Path:
    try:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        trial_model().write(path := Path(folder, "trial.gguf"))
    except OSError as error:
        raise BadSetup(
            f"Tapster tests llama.cpp with a small temporary file, which cannot be written "
            f"({error}). Free 2 MB on that disk, or name another folder in TMPDIR."
        ) from error
    return path


def computed_logits(gpu: Gpu | None, settings: ModelSettings) -> Floats:
    own = ModelSettings(
        ctx_size=WIDTH,
        threads=settings.threads or 1,
        flash_attn=settings.flash_attn,
        mmap=False,
    ).model_copy(update={"draft_max": max(_STEPS)})
    gpus = [gpu] if gpu else []
    with ExitStack() as cleanup:
        path = _written(cleanup)
        model = Model(path, Weights(own, gpus, Placement(WIDTH, (LAYERS + 1,) * len(gpus))))
        # Now, since a crash would leave it behind.
        cleanup.close()
        cleanup.callback(model.close)
        context = Context(model, own, WIDTH, 1)
        cleanup.callback(context.close)
        rows: list[Floats] = []
        for step in np.split(TOKENS, np.cumsum(_STEPS)[:-1]):
            rows += map(np.copy, context.decode_each(Slice(0, len(rows), step)))
        return np.array(rows)


def try_device(gpu: Gpu | None, settings: ModelSettings) -> None:
    """None is the CPU. Raises `StartupError`, if the build does not crash."""
    errors = errors_by_step(computed_logits(gpu, settings), trial_model().logits(TOKENS))
    for size, error in zip(_STEPS, errors, strict=True):
        # Written so that NaN fails too.
        if not error <= MOST_ERROR:
            place = f"{gpu.name} ({gpu.description})" if gpu else "the CPU"
            way = "token by token" if size == 1 else "in a batch"
            raise StartupError(f"A short test gave a wrong answer on {place}, {way}.")


def try_gpus(settings: ModelSettings, backend: str | None) -> None:
    if [name.lower() for name in settings.device] == ["none"]:
        return
    if backend and not devices.local_gpus():
        raise StartupError(library.why_absent(library.loaded().spec.folder, backend))
    for gpu in _own_gpus(settings):
        try_device(gpu, settings)
