"""Tells whether a model's files, and all else that its cells depend on, are still the same."""

import hashlib
from contextlib import suppress
from pathlib import Path

from tapster.native import pinned
from tapster.native.loading.split_files import parts_of
from tapster.native.settings import EngineSpec, ModelSettings

# Raise it when what a cache file means changes.
_DISK_FORMAT = 4
# These change the speed or the place of the work, but not its result beyond rounding.
_NOT_IN_FINGERPRINT = {
    *("threads", "threads_batch", "batch_size", "ubatch_size", "parallel", "ctx_size", "mmap"),
    *("rpc_servers", "device", "gpu_layers", "split_mode", "main_gpu", "tensor_split", "mlock"),
    *("gpu_memory", "fit_target", "cpu_moe", "n_cpu_moe", "override_tensor"),
    *("speculate", "model_draft", "draft_max", "gpu_layers_draft"),
}
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def _parts(path: Path) -> list[Path]:
    return [path.with_name(name) for name in parts_of(path.name)]


def file_stamps(path: Path) -> tuple[tuple[int, int], ...] | None:
    """None if a part is gone, which does not harm a model that is loaded."""
    with suppress(OSError):
        return tuple((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, _parts(path)))
    return None


def _sampled_digest(path: Path) -> str:
    step, digest = max(_SAMPLE_BYTES, path.stat().st_size // _SAMPLES), hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, path.stat().st_size, step):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def file_identity(path: Path) -> tuple[object, ...]:
    """Other weights can be copied in with the old size and time, so the bytes are sampled too."""
    stats = {part.resolve(): part.stat() for part in _parts(path)}
    return tuple(
        (str(part), stat.st_size, stat.st_mtime_ns, _sampled_digest(part))
        for part, stat in stats.items()
    )


def fingerprint(spec: EngineSpec, files: tuple[object, ...], is_stretched: bool, pool: str) -> str:
    """`files` must have been read before the weights were."""
    settings = spec.settings.model_dump(
        include=ModelSettings.model_fields.keys() - _NOT_IN_FINGERPRINT
    )
    build = (pinned.COMMIT, str(spec.library.folder.resolve()))
    identity = (_DISK_FORMAT, build, files, settings, is_stretched, pool)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
