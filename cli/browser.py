"""Opens an address in the user's browser."""

import os
import subprocess
import sys
import threading
import webbrowser
from contextlib import suppress


def _open(url: str) -> None:
    if sys.platform != "linux" or not getattr(sys, "frozen", False):
        webbrowser.open(url)
        return
    # The program's own libraries come first on this path, and would break the browser.
    own = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH_ORIG", "")}
    with suppress(OSError):
        subprocess.Popen([os.environ.get("BROWSER") or "xdg-open", url], env=os.environ | own)


def open_in_browser(url: str) -> threading.Thread:
    """Some browsers return only when they are closed."""
    thread = threading.Thread(target=_open, args=(url,), daemon=True)
    thread.start()
    return thread
