"""The ways in which a user or the system asks Tapster to stop."""

import ctypes
import signal
import sys
import time
from collections.abc import Callable

# SIGHUP comes when a terminal is closed, and SIGBREAK is Ctrl-Break on Windows.
STOP_SIGNALS = [
    signal.Signals[name]
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    if name in signal.Signals.__members__
]
_CTRL_CLOSE_EVENT = 2
# Windows allows about five seconds, so this is never reached.
_CLOSING_SECONDS = 60
_handlers: list[object] = []


def on_console_close(stop: Callable[[], object]) -> None:
    """Windows ends a process as soon as its handler returns, which Python's does at once."""
    if sys.platform == "win32":

        def handle(event: int) -> bool:
            if is_closing := event >= _CTRL_CLOSE_EVENT:
                stop()
                time.sleep(_CLOSING_SECONDS)
            return is_closing

        _handlers.append(ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)(handle))
        ctypes.windll.kernel32.SetConsoleCtrlHandler(_handlers[-1], True)
