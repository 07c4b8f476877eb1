"""Asks llama.cpp how much memory a context and its model take, or would take if they were real.

llama-server's own fit calls the same function. It has no C form: it returns a C++ std::map, which
is read here. The three standard libraries all keep one as a tree, with each value 32 bytes into
its node.
"""

import ctypes
import mmap
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tapster.native.libllama import library
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.library import api
from tapster.native.memory import Buffers, MemoryUse

_VALUE_OFFSET = 32
# The buffer type, and the bytes of weights, of context and of compute buffers in it.
_VALUE = struct.Struct("<4Q")
_MOST_BUFFER_TYPES = 256
# As the Itanium ABI and as Microsoft's spell it.
_SYMBOL = re.compile(
    rb"_Z26llama_get_memory_breakdownPK13llama_context|\?llama_get_memory_breakdown@@[^\0]+"
)


class Unmeasurable(Exception):
    pass


@dataclass(frozen=True)
class TreeLayout:
    """Where things are, counted in pointers."""

    # In the map.
    size: int
    root: int
    # In a node.
    left: int
    right: int
    # Microsoft's map points to a head node, which holds the root and stands for "no child".
    has_head: bool = False


GNU = TreeLayout(size=5, root=2, left=2, right=3)
LLVM = TreeLayout(size=2, root=1, left=0, right=1)
MICROSOFT = TreeLayout(size=1, root=1, left=0, right=2, has_head=True)


class StdMap(ctypes.Structure):
    """Large enough for any of the three, and so returned through a pointer as they are."""

    _fields_ = (("words", ctypes.c_uint64 * 8),)


def _words(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}Q", ctypes.string_at(address, 8 * count))


def map_values(words: Sequence[int], layout: TreeLayout) -> list[tuple[int, ...]]:
    no_child = words[0] if layout.has_head else 0
    root = _words(words[0], 2)[layout.root] if layout.has_head else words[layout.root]
    values: list[tuple[int, ...]] = []
    waiting = [root]
    while waiting and len(values) < _MOST_BUFFER_TYPES:
        if (node := waiting.pop()) != no_child:
            links = _words(node, 4)
            waiting += [links[layout.left], links[layout.right]]
            values.append(_VALUE.unpack(ctypes.string_at(node + _VALUE_OFFSET, _VALUE.size)))
    if len(values) != words[layout.size]:
        raise Unmeasurable("its memory breakdown has an unknown layout")
    return values


@cache
def _function() -> tuple[Any, TreeLayout]:
    build = library.loaded()
    with (
        build.llama_file.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        symbol = next((found[0].decode() for found in _SYMBOL.finditer(image)), "")
        # LLVM's library keeps its names in this namespace.
        is_llvm = image.find(b"St3__1") >= 0
    if not (symbol and hasattr(build.llama, symbol)):
        raise Unmeasurable("it has no llama_get_memory_breakdown")
    function = build.llama[symbol]
    function.restype, function.argtypes = StdMap, [ctypes.c_void_p]
    return function, MICROSOFT if symbol.startswith("?") else LLVM if is_llvm else GNU


def memory_use(context: int, gpus: Sequence[Gpu]) -> MemoryUse:
    """Raises `Unmeasurable`. The map, a few hundred bytes, is never freed."""
    function, layout = _function()
    on_gpus, in_ram = {gpu.handle: Buffers() for gpu in gpus}, Buffers()
    for buffer_type, *sizes in map_values(function(context).words, layout):
        device = api.ggml_backend_buft_get_device(buffer_type)
        if device in on_gpus and not api.ggml_backend_buft_is_host(buffer_type):
            on_gpus[device] += Buffers(*sizes)
        else:
            in_ram += Buffers(*sizes)
    return MemoryUse(tuple(on_gpus.values()), in_ram)
