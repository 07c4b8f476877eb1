"""Makes a file of any length that takes no room on the disk."""

import ctypes
import os
import sys
from pathlib import Path

_FSCTL_SET_SPARSE = 0x900C4


def write_sparse(path: Path, head: bytes, size: int) -> None:
    """All that follows `head` reads as zeros."""
    with path.open("wb") as file:
        if sys.platform == "win32":
            import msvcrt

            handle, returned = (
                ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())),
                ctypes.c_ulong(),
            )
            if not ctypes.windll.kernel32.DeviceIoControl(
                handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
            ):
                raise ctypes.WinError()
        file.write(head)
        # Not truncate, which writes every zero on Windows.
        if size > len(head):
            file.seek(size - 1, os.SEEK_SET)
            file.write(b"\0")
