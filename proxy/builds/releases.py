"""The builds in releases.toml, and which of them suit a machine."""

import math
import tomllib
from pathlib import Path
from typing import Literal

from tapster.native import pinned
from tapster.native.frozen import Frozen
from tapster.proxy.builds.machine import Machine

RELEASE_URL = f"https://github.com/ggml-org/llama.cpp/releases/download/{pinned.RELEASE}"
_BEST_FIRST = ("cuda", "metal", "vulkan", "cpu")


class Archive(Frozen):
    file: str
    megabytes: int
    sha256: str


class Build(Frozen):
    name: str
    system: str
    processor: str
    backend: Literal["cuda", "metal", "vulkan", "cpu"]
    min_driver: tuple[int, ...] = ()
    min_capability: float = 0
    capabilities_below: float = math.inf
    min_runtime: tuple[int, ...] = ()
    archives: tuple[Archive, ...]

    def suits_gpu_of(self, machine: Machine) -> bool:
        if self.backend == "cuda":
            gpu = machine.nvidia
            return bool(
                gpu and gpu.driver >= self.min_driver and gpu.capability >= self.min_capability
            )
        return self.backend != "vulkan" or machine.has_vulkan

    def obstacle_on(self, machine: Machine) -> str | None:
        """Why it is unlikely to load there, and what to do."""
        if machine.runtime is None or machine.runtime >= self.min_runtime:
            return None
        needed, has = _dotted(self.min_runtime), _dotted(machine.runtime) or "none"
        if self.system == "Windows":
            return (
                f"It needs version {needed} of the Microsoft Visual C++ Redistributable, and this "
                f"PC has {has}. Install https://aka.ms/vc14/vc_redist.{self.processor}.exe and "
                "start again."
            )
        how = " with CMAKE_ARGS=-DGGML_CUDA=ON" if self.backend == "cuda" else ""
        return f"It needs glibc {needed}, and this Linux has {has}. Tapster can compile one{how}."


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


BUILDS = [
    Build.model_validate(table)
    for table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["builds"]
]


def builds_for(machine: Machine, wanted: str) -> list[Build]:
    """The best first. A back end that is wanted by name is tried whatever the hardware seems."""
    own = [b for b in BUILDS if (b.system, b.processor) == (machine.system, machine.processor)]
    suited = [build for build in own if build.suits_gpu_of(machine)]
    if wanted == "auto":
        return suited
    first = [b for b in suited if b.backend == wanted] or [b for b in own if b.backend == wanted][
        -1:
    ]
    if not first:
        # The one build for Apple's own processors also runs without their GPU.
        return suited
    return first + [b for b in suited if _BEST_FIRST.index(b.backend) > _BEST_FIRST.index(wanted)]


def advice_for(machine: Machine) -> str | None:
    """What the user could change to get a faster build than `builds_for` gives."""
    if machine.is_emulated:
        gain = "the GPU" if machine.system == "Darwin" else "the processor's full speed"
        return (
            "This Python is made for Intel processors and runs in an emulator here, as llama.cpp "
            f"then must. Install Python for arm64 to use {gain}."
        )
    own = [b for b in BUILDS if (b.system, b.processor) == (machine.system, machine.processor)]
    cuda, gpu = [build for build in own if build.backend == "cuda"], machine.nvidia
    if not (gpu and cuda):
        return None
    # An older build runs on a newer card, but has no kernels that were made for it.
    fitting = [b for b in cuda if b.min_capability <= gpu.capability < b.capabilities_below]
    if fitting and gpu.driver < fitting[-1].min_driver:
        needed, has = _dotted(fitting[-1].min_driver), _dotted(gpu.driver)
        return (
            f"The CUDA build for this card needs NVIDIA's driver {needed}, and this machine has "
            f"{has}. Update the driver for the best speed."
        )
    return None
