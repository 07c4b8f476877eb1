"""Turns what llama.cpp logged about a failed load into the cause and its own remedy."""

import re
from collections.abc import Mapping

from tapster.native.errors import UNEXPLAINED, OutOfGpuMemory, OutOfMemory, StartupError

_SHORTAGE = re.compile(r"(?:failed|unable) to allocate|bad.alloc|Cannot allocate memory")
# A buffer type is named after its device. The CPU's, and those that a GPU pins, are in RAM.
_GPU_BUFFER = re.compile(r"to allocate (?!CPU|AMX|\S+_Host)([A-Z]\S*\d\S*|MTL\S*) buffer")


def explain(
    what: str, cause: str, remedies: Mapping[str, str], *, in_ram: str, on_gpu: str
) -> StartupError:
    """`remedies` are by a pattern in the cause. The last two are for a lack of memory."""
    if gpu := _GPU_BUFFER.search(cause):
        return OutOfGpuMemory(f"{what}, as {gpu[1]} has too little free memory. {on_gpu}")
    if _SHORTAGE.search(cause):
        return OutOfMemory(f"{what}, as there is too little free RAM. {in_ram}")
    known = (remedy for pattern, remedy in remedies.items() if re.search(pattern, cause))
    return StartupError(f"{what}: {cause}. {next(known, UNEXPLAINED)}")
