"""The names of the disk tier's files, which tell the model and the owner without being opened."""

import hashlib
import uuid
from pathlib import Path

SUFFIX = ".kv"
PARTIAL_SUFFIX = ".partial"
AUDIT_SUFFIX = ".audit"


def _tag(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:16]


def new_path(folder: Path, fingerprint: str, owner: str) -> Path:
    return folder / f"{fingerprint}-{_tag(owner)}-{uuid.uuid4().hex}{SUFFIX}"


def delete_owned(folder: Path, owner: str) -> None:
    """Of every model, loaded or not."""
    for file in folder.glob(f"*-{_tag(owner)}-*{SUFFIX}"):
        file.unlink(missing_ok=True)


def clear_folder(folder: Path) -> int:
    """Deletes the cache's files, and no others. Returns the bytes freed."""
    files = [
        file for end in (SUFFIX, PARTIAL_SUFFIX, AUDIT_SUFFIX) for file in folder.glob(f"*{end}")
    ]
    size = sum(file.stat().st_size for file in files)
    for file in files:
        file.unlink()
    return size
