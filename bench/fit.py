"""The layers and the context that Tapster fits on a GPU, against llama-server's own fit.

The models have real sizes and no weights. The GPU is the CPU behind an RPC server, and each side
gets the same room on it.
"""

import re
import subprocess
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from bench.peer import program
from tapster.native.libllama import devices
from tapster.native.loading.fitting import Fitter, open_outline
from tapster.native.memory import MIB
from tapster.native.settings import EngineSpec, ModelSettings
from tests.support.llama_source import llama_library
from tests.support.real_shapes import real_shape
from tests.support.rpc import rpc_server
from tests.support.server import free_port

_MARGIN_MIB = 1024
# What is free on cards of 8, 12, 16 and 24 GB.
_FREE_MIB = (7000, 11_000, 15_000, 23_000)


def _cell(layers: int, context: int, experts: int) -> str:
    in_ram = f", the experts of {experts} in RAM" if experts else ""
    return f"{layers} layers, {context:,} tokens{in_ram}"


def _theirs(fitter: Fitter, model: Path, address: str, unusable_mib: int) -> str:
    """It cannot be told what is free, so it is told to leave the rest alone."""
    flags = ["-m", model, "--rpc", address, "--fit-target", unusable_mib, "--port", free_port()]
    command = [*map(str, [program("llama-server"), *flags, "-lv", 4])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        said = "".join(takewhile(lambda line: "to free memory took" not in line, server.stderr))
        server.kill()
    assert "successfully fit" in said, said
    *_, context = fitter.shape.trained_context, *re.findall(r"reduced from \d+ to (\d+)", said)
    placed = re.findall(r"(\d+) layers(?: \( *(\d+) overflowing\))?, +\d+ MiB used", said)
    layers, experts = placed[-1] if placed else (fitter.shape.layers, 0)
    return _cell(int(layers), int(context), int(experts or 0))


def main() -> None:
    print("| model | free, MiB | llama-server | Tapster |")
    llama_library()
    with rpc_server() as ours, rpc_server() as theirs:
        (gpu,) = devices.connect(ours)
        for name in ("gemma-31b", "nemo-12b", "qwen-30b-a3b"):
            spec = EngineSpec(real_shape(name), name, ModelSettings(), llama_library())
            with closing(open_outline(spec)) as outline:
                for free in _FREE_MIB:
                    fitter = Fitter(spec, outline, [replace(gpu, free_bytes=free * MIB)])
                    placed = fitter.place()
                    own = _cell(sum(placed.layers), placed.context, len(placed.cpu_experts))
                    unusable = gpu.free_bytes // MIB - free + _MARGIN_MIB
                    peer = _theirs(fitter, spec.path, theirs, unusable)
                    print(f"| {name} | {free:,} | {peer} | {own} |", flush=True)


if __name__ == "__main__":
    main()
