"""Tries a build in a process of its own, in one way after another, until it computes rightly."""

import asyncio
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from tapster.native.errors import BadSetup, OutOfMemory, StartupError, TapsterError, WrongLibrary
from tapster.native.process.child import Child
from tapster.native.process.messages import WorkerCalls
from tapster.native.settings import LibrarySpec, ModelSettings
from tapster.proxy.builds.errors import BuildFailed
from tapster.proxy.progress import reporting

log = logging.getLogger(__name__)

# A first start of CUDA can compile its kernels for the card.
_SECONDS = 300


@dataclass(frozen=True)
class Needs:
    """How the build is going to be used."""

    settings: ModelSettings
    repacks: bool = True


class CpuFailed(BuildFailed):
    def __init__(self, message: str, spec: LibrarySpec, variants: list[str]) -> None:
        super().__init__(message)
        self.spec, self.variants = spec, variants


class GpuFailed(BuildFailed):
    """The build did compute rightly on the CPU."""

    def __init__(self, message: str, spec: LibrarySpec) -> None:
        super().__init__(message)
        self.without_gpus = replace(spec, uses_gpus=False)


def try_build(folder: Path, backend: str | None, needs: Needs) -> LibrarySpec:
    """In its best way alone. `backend` must find a GPU. Raises `BuildFailed` or `WrongLibrary`."""
    return _try(LibrarySpec(folder, repacks=needs.repacks), backend, needs)


def try_other_ways(failure: CpuFailed, backend: str | None, needs: Needs) -> LibrarySpec:
    """Without repacking, and then with each of the build's other variants for this CPU."""
    first = failure.spec
    ways = [
        replace(first, cpu_variant=variant, repacks=repacks)
        for variant in (None, *failure.variants[1:])
        for repacks in ((True, False) if first.repacks else (False,))
    ]
    for way in ways[1:]:
        try:
            _try(way, backend, needs)
        except CpuFailed:
            continue
        variant = f" with its {way.cpu_variant} variant" if way.cpu_variant else ""
        log.warning(
            "The llama.cpp in %s has a fault. %s It passes%s%s, so it runs that way, which may be "
            "slower.",
            *(first.folder, failure, variant, "" if way.repacks else " without repacking"),
        )
        return way
    raise failure


def _try(spec: LibrarySpec, backend: str | None, needs: Needs) -> LibrarySpec:
    try:
        with reporting("Testing llama.cpp on this machine"):
            asyncio.run(asyncio.wait_for(_run(spec, backend, needs.settings), _SECONDS))
    except TimeoutError as error:
        raise BuildFailed(f"It did not finish a short test in {_SECONDS} s.") from error
    return spec


async def _run(spec: LibrarySpec, backend: str | None, settings: ModelSettings) -> None:
    child, variants, is_cpu_sound = await Child.spawn(lambda _: None), None, False
    try:
        variants = await child.prepare("opened llama.cpp", WorkerCalls.load_library, spec)
        await child.prepare("ran a short test on the CPU", WorkerCalls.try_cpu, settings)
        is_cpu_sound = True
        await child.prepare("ran a short test on the GPU", WorkerCalls.try_gpus, settings, backend)
    except (WrongLibrary, BadSetup):
        raise
    except OutOfMemory as error:
        # That is no fault of the build, so another would only hide it.
        remedy = ", or add --device none to do without the GPU" if is_cpu_sound else ""
        raise StartupError(
            f"A short test of llama.cpp on the {'GPU' if is_cpu_sound else 'CPU'} ran out of "
            f"memory, or was killed. Close other programs{remedy}."
        ) from error
    except TapsterError as error:
        cause = str(error)
        if is_cpu_sound:
            raise GpuFailed(cause, spec) from error
        raise (
            BuildFailed(cause) if variants is None else CpuFailed(cause, spec, variants)
        ) from error
    finally:
        await child.end()
