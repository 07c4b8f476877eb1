"""Arithmetic on saved keys, with ggml's own types and its RoPE."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapster.native.errors import EngineError
from tapster.native.libllama import bindings
from tapster.native.libllama.library import api
from tapster.native.libllama.saved_state import Cells, Tensor

Floats = NDArray[np.float32]

_TYPES = bindings.ENUMS["GGML_TYPE"]
_PLAIN_TYPES: dict[int, Any] = {_TYPES["f32"]: np.float32, _TYPES["f16"]: np.float16}
# Enough for the descriptions of a graph that turns one layer.
_CONTEXT_BYTES = 2**18
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Rotation:
    """How one layer's keys turn with their position."""

    head_size: int
    # Whether the second half of the turning dimensions pairs with the first, or neighbours pair.
    pairs_halves: bool
    # In radians a position, for each pair.
    speeds: NDArray[np.float64]


@cache
def _hadamard(size: int) -> Floats:
    """llama.cpp mixes keys with this before it quantises them. It is its own inverse."""
    matrix = np.full((1, 1), size**-0.5, np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


def _mixed(floats: Floats, size: int) -> Floats:
    return (floats.reshape(-1, size) @ _hadamard(size)).reshape(floats.shape) if size else floats


def as_floats(keys: Tensor, hadamard_size: int) -> Floats:
    """A row for each cell."""
    if keys.type in _PLAIN_TYPES:
        floats = keys.data.view(_PLAIN_TYPES[keys.type]).astype(np.float32)
    else:
        traits, data = api.ggml_get_type_traits(keys.type).contents, np.ascontiguousarray(keys.data)
        floats = np.empty(
            (len(data), data.shape[1] // traits.type_size * traits.blck_size), np.float32
        )
        traits.to_float(data.ctypes.data, floats.ctypes.data, floats.size)
    return _mixed(floats, hadamard_size)


def _store(floats: Floats, keys: Tensor, hadamard_size: int) -> None:
    floats = _mixed(floats, hadamard_size)
    rows, width = floats.shape
    api.ggml_quantize_chunk(
        keys.type, floats.ctypes.data, keys.data.ctypes.data, 0, rows, width, None
    )


class KeyTurner:
    def __init__(self, threads: int) -> None:
        device = api.ggml_backend_dev_by_type(bindings.GGML_BACKEND_DEVICE_TYPE_CPU)
        self._backend = api.ggml_backend_dev_init(device, None)
        registry = api.ggml_backend_dev_backend_reg(device)
        address = api.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(address)(self._backend, threads)

    def close(self) -> None:
        api.ggml_backend_free(self._backend)

    def turn(
        self, source: Cells, target: Cells, rotations: Sequence[Rotation], distance: int
    ) -> None:
        """It is a pure rotation, so YaRN's gain is not applied a second time."""
        for keys, turned, rotation in zip(source.keys, target.keys, rotations, strict=False):
            if keys.type in _PLAIN_TYPES and not source.hadamard_size:
                plain = (each.data.view(_PLAIN_TYPES[keys.type]) for each in (keys, turned))
                self._rope(np.ascontiguousarray(next(plain)), next(plain), rotation, distance)
            else:
                floats = as_floats(keys, source.hadamard_size)
                self._rope(floats, floats, rotation, distance)
                _store(floats, turned, source.hadamard_size)

    def _rope(
        self, keys: NDArray[Any], target: NDArray[Any], rotation: Rotation, distance: int
    ) -> None:
        # At position 1 and with base 1, each pair turns by the inverse of its factor.
        angles = np.maximum(rotation.speeds * distance % (2 * np.pi), 1e-30)
        position, factors = np.ones(1, np.int32), np.ones(rotation.head_size // 2, np.float32)
        factors[: len(angles)] = 1 / angles
        with ExitStack() as cleanup:
            context = api.ggml_init(bindings.ggml_init_params(_CONTEXT_BYTES, None, True))
            cleanup.callback(api.ggml_free, context)

            def placed(tensor: int, array: NDArray[Any]) -> int:
                # Only the buffer's own start must be aligned.
                start = array.ctypes.data - array.ctypes.data % _ALIGNMENT
                buffer = api.ggml_backend_cpu_buffer_from_ptr(start, array.nbytes + _ALIGNMENT)
                cleanup.callback(api.ggml_backend_buffer_free, buffer)
                api.ggml_backend_tensor_alloc(buffer, tensor, array.ctypes.data)
                return tensor

            def wrapped(array: NDArray[Any], kind: int, width: int) -> int:
                return placed(
                    api.ggml_new_tensor_2d(context, kind, width, array.size // width), array
                )

            given = (
                wrapped(keys, _TYPES["f16" if keys.itemsize == 2 else "f32"], rotation.head_size),
                wrapped(position, bindings.GGML_TYPE_I32, 1),
                wrapped(factors, _TYPES["f32"], len(factors)),
            )
            mode = (
                bindings.LLAMA_ROPE_TYPE_NEOX
                if rotation.pairs_halves
                else bindings.LLAMA_ROPE_TYPE_NORM
            )
            turned = api.ggml_rope_ext(context, *given, 2 * len(angles), mode, 0, 1, 1, 0, 1, 0, 0)
            placed(turned, target)
            graph = api.ggml_new_graph(context)
            api.ggml_build_forward_expand(graph, turned)
            if api.ggml_backend_graph_compute(self._backend, graph):
                raise EngineError("llama.cpp failed to turn cached keys.")
