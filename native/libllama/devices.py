"""The GPUs that llama.cpp can use. RPC servers count as GPUs."""

import ctypes
import platform
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tapster.native.errors import StartupError
from tapster.native.libllama import bindings
from tapster.native.libllama.library import api, loaded, take_errors

_RPC = "RPC"
_STAND_IN_SECONDS = 10


@dataclass(frozen=True)
class Gpu:
    handle: int
    # llama.cpp's name, such as CUDA0.
    name: str
    description: str
    backend: str
    is_integrated: bool
    free_bytes: int

    @property
    def is_remote(self) -> bool:
        return self.backend.startswith(_RPC)

    @property
    def shares_ram(self) -> bool:
        """llama.cpp does not count Apple's own GPUs as integrated."""
        return self.is_integrated or (self.backend == "MTL" and platform.machine() == "arm64")


def _handles() -> list[int]:
    return list(map(api.ggml_backend_dev_get, range(api.ggml_backend_dev_count())))


def _describe(handle: int) -> Gpu:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    api.ggml_backend_dev_memory(handle, ctypes.byref(free), ctypes.byref(total))
    return Gpu(
        handle,
        name=api.ggml_backend_dev_name(handle).decode(),
        description=api.ggml_backend_dev_description(handle).decode(errors="replace"),
        backend=api.ggml_backend_reg_name(api.ggml_backend_dev_backend_reg(handle)).decode(),
        is_integrated=api.ggml_backend_dev_type(handle) == bindings.GGML_BACKEND_DEVICE_TYPE_IGPU,
        free_bytes=free.value,
    )


def local_gpus() -> list[Gpu]:
    if not loaded().spec.uses_gpus:
        return []
    types = (bindings.GGML_BACKEND_DEVICE_TYPE_GPU, bindings.GGML_BACKEND_DEVICE_TYPE_IGPU)
    return [
        _describe(handle) for handle in _handles() if api.ggml_backend_dev_type(handle) in types
    ]


def preferred(gpus: Sequence[Gpu]) -> list[Gpu]:
    """The dedicated ones if there are any, through one back end, so that none is listed twice."""
    best = [gpu for gpu in gpus if not gpu.is_integrated] or gpus
    return [gpu for gpu in best if gpu.backend == best[0].backend]


def cpu_description() -> str:
    cpu = api.ggml_backend_dev_by_type(bindings.GGML_BACKEND_DEVICE_TYPE_CPU)
    return _describe(cpu).description


def splits_rows(gpu: Gpu) -> bool:
    registry = api.ggml_backend_dev_backend_reg(gpu.handle)
    return bool(api.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_split_buffer_type"))


def buffer_types(gpus: Sequence[Gpu]) -> dict[str, int]:
    """By the names that --override-tensor uses."""
    cpu = api.ggml_backend_dev_by_type(bindings.GGML_BACKEND_DEVICE_TYPE_CPU)
    types = {gpu.name: api.ggml_backend_dev_buffer_type(gpu.handle) for gpu in gpus}
    types |= {api.ggml_backend_buft_name(kind).decode(): kind for kind in types.values()}
    return {"CPU": api.ggml_backend_dev_buffer_type(cpu), **types}


def _rpc_function(name: str, purpose: str) -> Any:
    registry = api.ggml_backend_reg_by_name(_RPC.encode())
    if not registry:
        raise StartupError(
            f"{purpose} needs a llama.cpp that was built with GGML_RPC=ON. The builds that "
            "--llama-build chooses among all are."
        )
    return getattr(bindings, name)(api.ggml_backend_reg_get_proc_address(registry, name.encode()))


def connect(endpoint: str) -> list[Gpu]:
    """The devices of an RPC server."""
    server = _rpc_function("ggml_backend_rpc_add_server", "rpc_servers")(endpoint.encode())
    if not server:
        raise StartupError(
            f"No RPC server answers at {endpoint}: {take_errors()}. Start one from the same "
            "llama.cpp version there, and write its address as HOST:PORT."
        )
    count = api.ggml_backend_reg_dev_count(server)
    return [_describe(api.ggml_backend_reg_dev_get(server, index)) for index in range(count)]


def serve_stand_ins(count: int) -> str:
    """Offers the CPU as `count` RPC devices until the process ends. Gives their address."""
    serve = _rpc_function("ggml_backend_rpc_start_server", "A dry run for GPUs that are not here")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    cpu = api.ggml_backend_dev_by_type(bindings.GGML_BACKEND_DEVICE_TYPE_CPU)
    endpoint, devices = f"127.0.0.1:{address[1]}", (ctypes.c_void_p * count)(*[cpu] * count)
    arguments = (endpoint.encode(), None, 1, count, devices)
    threading.Thread(target=serve, args=arguments, daemon=True).start()
    deadline = time.monotonic() + _STAND_IN_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(address):
            break
        time.sleep(0.01)
    return endpoint
