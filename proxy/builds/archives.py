"""Unpacks a zip or a tar. Nothing can land outside the folder, whatever the archive says."""

import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from tapster.proxy.builds.errors import BuildFailed

_PLAIN_NAME = re.compile(r"(?!\.\.?\Z)[^/\\:]+")


def unpack(archive: Path, folder: Path, *, under: str | None = None) -> None:
    """A tar's one top folder is left out. With `under`, only that folder inside it is taken."""
    try:
        if archive.suffix == ".zip":
            _unpack_zip(archive, folder)
        else:
            _unpack_tar(archive, folder, PurePosixPath(under or "").parts)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise BuildFailed(f"{archive.name} cannot be unpacked: {error}.") from error


def _checked(parts: Sequence[str]) -> Sequence[str]:
    if not all(map(_PLAIN_NAME.fullmatch, parts)):
        raise BuildFailed(f"The archive names {'/'.join(parts)!r}, which is outside its folder.")
    return parts


def _write(source: IO[bytes], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    with source, target.open("wb") as file:
        shutil.copyfileobj(source, file)


def _unpack_zip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            if not member.is_dir():
                parts = _checked(PurePosixPath(member.filename).parts)
                _write(opened.open(member), folder.joinpath(*parts))


def _unpack_tar(archive: Path, folder: Path, under: tuple[str, ...]) -> None:
    with tarfile.open(archive) as opened:
        for member in opened:
            inside = tuple(_checked(PurePosixPath(member.name).parts)[1:])
            if inside[: len(under)] != under or len(inside) == len(under):
                continue
            target = folder.joinpath(*inside[len(under) :])
            if member.issym():
                # A library's other names are links to a file beside it.
                (name,) = _checked([member.linkname])
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                target.symlink_to(name)
            elif (member.isfile() or member.islnk()) and (source := opened.extractfile(member)):
                _write(source, target)
                target.chmod(0o755 if member.mode & 0o100 else 0o644)
