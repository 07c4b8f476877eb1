"""Tries a build of llama.cpp: `python -m ...probe FOLDER BACKEND`. It may crash, so it runs apart.

If the build is of no use, it prints why and exits with 1.
"""

import os
import sys
from pathlib import Path

import numpy as np

from tapster.native.errors import StartupError
from tapster.native.libllama import bindings, devices, library
from tapster.native.libllama.library import api
from tapster.native.memory import MIB

_SIZE = 64


def multiplies_rightly(device: int) -> bool:
    """A driver that is too old for the build, or a GPU that is, shows only when a kernel runs."""
    backend = api.ggml_backend_dev_init(device, None)
    if not backend:
        return False
    context = api.ggml_init(bindings.ggml_init_params(mem_size=MIB, no_alloc=True))
    matrix = api.ggml_new_tensor_2d(context, bindings.ENUMS["GGML_TYPE"]["f32"], _SIZE, _SIZE)
    product = api.ggml_mul_mat(context, matrix, matrix)
    graph = api.ggml_new_graph(context)
    api.ggml_build_forward_expand(graph, product)
    if not api.ggml_backend_alloc_ctx_tensors(context, backend):
        return False
    values = np.random.default_rng(0).integers(-2, 3, (_SIZE, _SIZE)).astype(np.float32)
    result = np.zeros_like(values)
    api.ggml_backend_tensor_set(matrix, values.ctypes.data, 0, values.nbytes)
    api.ggml_backend_graph_compute(backend, graph)
    api.ggml_backend_tensor_get(product, result.ctypes.data, 0, result.nbytes)
    return bool(np.allclose(result, values @ values.T, atol=0.5))


def check(folder: Path, backend: str) -> None:
    library.load(folder)
    gpus = devices.preferred(devices.local_gpus())
    if backend != "cpu" and not gpus:
        raise StartupError(library.why_absent(folder, backend))
    cpu = api.ggml_backend_dev_by_type(bindings.GGML_BACKEND_DEVICE_TYPE_CPU)
    for name, device in [("the CPU", cpu), *((gpu.description, gpu.handle) for gpu in gpus)]:
        if not multiplies_rightly(device):
            raise StartupError(f"A test on {name} gave a wrong result: {library.take_errors()}.")


if __name__ == "__main__":
    try:
        check(Path(sys.argv[1]), sys.argv[2])
    except StartupError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.stdout.flush()
        os._exit(1)
    # Some back ends object to buffers that are still held when they are unloaded.
    os._exit(0)
