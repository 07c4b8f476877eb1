"""The builds in releases.toml, and which of them suit a machine."""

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
    archives: tuple[Archive, ...]

    def suits_gpu_of(self, machine: Machine) -> bool:
        if self.backend == "cuda":
            gpu = machine.nvidia
            return bool(
                gpu and gpu.driver >= self.min_driver and gpu.capability >= self.min_capability
            )
        return self.backend != "vulkan" or machine.has_vulkan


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
