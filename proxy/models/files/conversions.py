"""Keep one converted GGUF for each checkpoint, and make it in a process of its own."""

import glob
import hashlib
import logging
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tapster.native.errors import OutOfMemory, StartupError
from tapster.native.process.exits import explain_exit, last_words_log
from tapster.proxy.download import only_writer
from tapster.proxy.models.files import checkpoint, gguf_names
from tapster.proxy.progress import reporting

logger = logging.getLogger(__name__)

QUANT = "Q8_0"
SCRATCH_PREFIX = ".converting-"
# Raise this when the converter's output changes, so that older files are made again.
_CONVERTER_VERSION = 1


def converted_gguf(folder: Path, name: str, origin: str, models_dir: Path) -> Path:
    """`origin` tells apart checkpoints of one name, and outlasts a change to their files."""
    prefix = f"{name}-{_digest(origin)}-"
    # An embedding model is small, and its vectors would show the rounding.
    quant = "F16" if checkpoint.family(folder) == "bert" else QUANT
    target = models_dir / f"{prefix}{_fingerprint(folder)}-{quant}.gguf"
    if target.is_file():
        return target
    with only_writer(models_dir / ".lock", "converting a model"):
        if target.is_file():
            return target
        for broken_off in models_dir.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(broken_off, ignore_errors=True)
        logger.info("Converting %s to a %s GGUF in %s, once.", name, quant, models_dir)
        with reporting(f"Converting {name}"):
            _run_converter(folder, target)
    current = {target, projector_of(target)}
    for outdated in set(models_dir.glob(f"{glob.escape(prefix)}*-{quant}*.gguf")) - current:
        with suppress(OSError):  # on Windows, another Tapster may have it open
            outdated.unlink()
    return target


def projector_of(converted: Path) -> Path:
    """Where a converted model's projector is, if it has one."""
    return converted.with_name(f"{converted.stem}-mmproj.gguf")


def require_checkpoint(source: str, files: list[str], quant: str | None) -> None:
    """For a folder or repo that has no GGUF: refuse it unless converting can give what is asked."""
    if checkpoint.WEIGHTS not in files and checkpoint.WEIGHTS_INDEX not in files:
        gguf_names.refuse_pieces(files, source)
        raise StartupError(
            f"{source} has no GGUF model and no {checkpoint.WEIGHTS} to convert. "
            "Instead, use a GGUF of the model."
        )
    if checkpoint.CONFIG not in files:
        raise checkpoint.CannotConvert(f"it has no {checkpoint.CONFIG}")
    if quant is not None and quant.upper() != QUANT:
        raise StartupError(
            f"{source} has no GGUFs, and Tapster converts only to {QUANT}. "
            f"Leave out :{quant}, or use a GGUF of the model."
        )


def check_convertible(folder: Path) -> None:
    _run_converter(folder)


def _fingerprint(folder: Path) -> str:
    files = [folder / name for name in (*checkpoint.METADATA, *checkpoint.weight_files(folder))]
    stamps = [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]
    return _digest(repr((_CONVERTER_VERSION, stamps)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _run_converter(*paths: Path) -> None:
    # A child gives all of its memory back. -P keeps the working folder off its import path.
    command = [sys.executable, "-P", "-m", "tapster.proxy.models.files.convert", *map(str, paths)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode == 0:
        return
    if result.stdout:
        raise StartupError(result.stdout.decode(errors="replace"))
    printed = result.stderr.decode(errors="replace")
    last_words_log.debug("The converter printed:\n%s", printed)
    ended = explain_exit(result.returncode, printed)
    remedy = "Close other programs, or use a GGUF." if ended.error is OutOfMemory else ended.remedy
    raise StartupError(f"The converter stopped: {ended.cause}. {remedy}".strip())
