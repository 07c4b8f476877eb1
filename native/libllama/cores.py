"""Asks Windows and macOS which cores are fast. Both tell it only through C."""

import ctypes
import struct
import sys

_RELATION_PROCESSOR_CORE = 0
# Each record starts with its relation, its size, its flags and its efficiency class.
_RECORD = struct.Struct("<IIBB")


def fast_cores_in(records: bytes) -> int:
    """Reads what GetLogicalProcessorInformationEx gives: one record for each core."""
    classes, offset = [], 0
    while offset < len(records):
        _, size, _, efficiency_class = _RECORD.unpack_from(records, offset)
        classes.append(efficiency_class)
        offset += size
    # The higher the class, the faster the core.
    return classes.count(max(classes, default=0))


def performance_cores() -> int | None:
    """None where the system does not say."""
    if sys.platform == "win32":
        ask, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_ulong()
        ask(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if ask(_RELATION_PROCESSOR_CORE, records, ctypes.byref(size)):
            return fast_cores_in(records.raw) or None
    if sys.platform == "darwin":
        count, length = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        ctypes.CDLL(None).sysctlbyname(
            b"hw.perflevel0.physicalcpu",
            ctypes.byref(count),
            ctypes.byref(length),
            None,
            ctypes.c_size_t(0),
        )
        return count.value or None
    return None
