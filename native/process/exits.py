"""Says why one of our processes ended, from its exit code and the last that it printed."""

import logging
import re
import signal
from contextlib import suppress
from dataclasses import dataclass

from tapster.native.errors import UNEXPLAINED, BadSetup, OutOfMemory, StartupError

# What a failed process printed is for the log's file, and too much for the terminal.
last_words_log = logging.getLogger("tapster.last_words")


@dataclass(frozen=True)
class Exit:
    cause: str
    # Sentences. They are empty where nothing needs doing.
    remedy: str = ""
    # What to raise if it happened during start-up.
    error: type[StartupError] = StartupError

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}".strip()


_NO_RAM = Exit("it ran out of RAM", "Close other programs, or lower --ctx-size.", OutOfMemory)
_STOPPED = Exit("it was told to stop", error=BadSetup)
# llama.cpp aborts on these, after one line about them.
_BY_LAST_WORDS = {
    r"(CUDA|ROCm) error: out of memory|what\(\):.*OutOfDeviceMemory": Exit(
        "the GPU ran out of memory",
        "Close other programs that use the GPU, or leave more of it free with --fit-target.",
        OutOfMemory,
    ),
    r"std::bad_alloc|^MemoryError": _NO_RAM,
    r"no kernel image is available|unsupported toolchain": Exit(
        "this build of llama.cpp has no code that the GPU's driver can run", "Update the driver."
    ),
    r"what\(\):.*DeviceLost": Exit(
        "the GPU's driver was reset", "Update the driver, or lower --ubatch-size."
    ),
    r"Remote RPC server crashed": Exit("an RPC server broke off", "Look at that server's log."),
}
_BY_SIGNAL = {
    "SIGKILL": Exit(
        "it was killed",
        "If nobody did that, the system ran out of RAM: close other programs, or use a smaller "
        "model or --ctx-size.",
        OutOfMemory,
    ),
    "SIGILL": Exit(
        "llama.cpp used an instruction that this processor refused",
        "Another build may do without it; --llama-build chooses one.",
    ),
    "SIGBUS": Exit(
        "a file that it was using could no longer be read",
        "Check that the model's drive is connected, and that nothing is writing to the file.",
    ),
    **dict.fromkeys(("SIGINT", "SIGTERM", "SIGHUP"), _STOPPED),
}
_BY_WINDOWS_STATUS = {
    0xC0000006: _BY_SIGNAL["SIGBUS"],
    0xC0000017: _NO_RAM,
    0xC000001D: _BY_SIGNAL["SIGILL"],
    0xC000013A: _STOPPED,
}
_WINDOWS_ERRORS = 0xC0000000
_TELLING_LINES = 12


def explain_exit(code: int, last_words: str = "") -> Exit:
    lines = "\n".join(last_words.splitlines()[-_TELLING_LINES:])
    name = f"signal {-code}"
    with suppress(ValueError):
        name = signal.Signals(-code).name
    if known := _BY_SIGNAL.get(name) or _BY_WINDOWS_STATUS.get(code):
        return known
    for pattern, known in _BY_LAST_WORDS.items():
        if re.search(pattern, lines, re.MULTILINE):
            return known
    if check := re.search(r"GGML_ASSERT\(.*\) failed", lines):
        return Exit(f"llama.cpp gave up at a check of its own, {check[0]}", UNEXPLAINED)
    if code < 0 or code >= _WINDOWS_ERRORS:
        return Exit(f"it crashed ({name if code < 0 else f'0x{code:X}'})", UNEXPLAINED)
    return Exit(f"it exited with code {code}", UNEXPLAINED)
