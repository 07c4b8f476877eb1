"""Loads libllama, collects its log and lists its devices."""

import ctypes
import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tapster.native.errors import StartupError

try:
    from llama_cpp import __version__, llama_cpp
except (ImportError, OSError, RuntimeError) as error:
    raise StartupError(
        f"The llama.cpp library did not load: {error}\n"
        "A GPU build needs its vendor's driver and runtime (CUDA or Vulkan), and on Windows every "
        "build needs the Microsoft Visual C++ Redistributable. Install what is missing, or "
        "rebuild for the CPU: uv sync --no-cache --reinstall-package llama-cpp-python"
    ) from error

# The bindings are ctypes functions; their annotations describe Python values that C never sees.
api: Any = llama_cpp
VERSION: str = __version__

log = logging.getLogger("tapster.llama")

_LOG_ERROR = 4
_GPU_DEVICE_TYPES = (1, 2)
_BUFFER_SIZE = re.compile(r"(\S+)\s+(model|KV|RS|compute|output) buffer size\s*=\s*([\d.]+) MiB")
_errors: deque[str] = deque(maxlen=4)
_listeners: list[dict[str, float]] = []


def _receive_log(level: int, raw: bytes, _: object) -> None:
    text = raw.decode(errors="replace").rstrip()
    if level == _LOG_ERROR:
        _errors.append(text)
    if _listeners and (size := _BUFFER_SIZE.search(text)):
        device, kind = size[1], size[2]
        on_host = device.startswith(("CPU", "AMX")) or device.endswith("_Host")
        place = "RAM" if on_host else device.removesuffix("_Mapped")
        name = f"{'KV' if kind == 'RS' else 'compute' if kind == 'output' else kind} in {place}"
        _listeners[-1][name] = _listeners[-1].get(name, 0) + float(size[3])
    log.debug("%s", text)


_log_callback = api.llama_log_callback(_receive_log)
api.llama_log_set(_log_callback, None)
api.llama_backend_init()


def take_errors() -> str:
    """libllama returns only a null or a code, and logs the cause."""
    text = "; ".join(_errors)
    _errors.clear()
    return text or "llama.cpp gave no reason"


@contextmanager
def buffer_sizes() -> Iterator[dict[str, float]]:
    """MiB that libllama allocates meanwhile, by purpose and place."""
    _listeners.append({})
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int


def _ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    # From beside libllama, which LLAMA_CPP_LIB_PATH may have moved. Windows does not look a symbol
    # up in a library's dependencies.
    libraries = (api.load_shared_library(file, api._base_path) for file in ("ggml", "ggml-base"))
    function = next(getattr(library, name) for library in libraries if hasattr(library, name))
    function.restype, function.argtypes = result, arguments
    return function


def add_rpc_servers(endpoints: Sequence[str]) -> None:
    """Registers each server's devices, which then count as GPUs."""
    pointer, text = ctypes.c_void_p, ctypes.c_char_p
    registry = _ggml_function("ggml_backend_reg_by_name", pointer, text)(b"RPC")
    if not registry:
        raise StartupError(
            "rpc_servers needs llama.cpp built with RPC: CMAKE_ARGS=-DGGML_RPC=on uv sync "
            "--no-cache --reinstall-package llama-cpp-python"
        )
    look_up = _ggml_function("ggml_backend_reg_get_proc_address", pointer, pointer, text)
    connect = ctypes.CFUNCTYPE(pointer, text)(look_up(registry, b"ggml_backend_rpc_add_server"))
    for endpoint in endpoints:
        if not (server := connect(endpoint.encode())):
            raise StartupError(
                f"No RPC server answers at {endpoint}: {take_errors()}. Start one from the same "
                "llama.cpp version there, and write its address as HOST:PORT."
            )
        _ggml_function("ggml_backend_register", None, pointer)(server)


def gpus() -> list[Gpu]:
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    get = _ggml_function("ggml_backend_dev_get", pointer, size)
    kind = _ggml_function("ggml_backend_dev_type", ctypes.c_int, pointer)
    describe = _ggml_function("ggml_backend_dev_description", ctypes.c_char_p, pointer)
    memory = _ggml_function("ggml_backend_dev_memory", None, pointer, pointer, pointer)
    found: dict[int, list[Gpu]] = {}
    for device in map(get, range(_ggml_function("ggml_backend_dev_count", size)())):
        free, total = size(), size()
        memory(device, ctypes.byref(free), ctypes.byref(total))
        gpu = Gpu(describe(device).decode(errors="replace"), free.value)
        found.setdefault(kind(device), []).append(gpu)
    # llama.cpp uses an integrated GPU only when there is no dedicated one.
    return next((found[wanted] for wanted in _GPU_DEVICE_TYPES if wanted in found), [])


def built_for_gpu() -> bool:
    return bool(api.llama_supports_gpu_offload())
