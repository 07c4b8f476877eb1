"""An entry as a file: an uncompressed zip, whose checksums guard every block that is read."""

import tempfile
import zipfile
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from tapster.native.adapters import Adapters
from tapster.native.cache.blocks import Block, Extent, RamBlock
from tapster.native.cache.entry import Entry
from tapster.native.cache.file_names import PARTIAL_SUFFIX
from tapster.native.replacing import move_into_place

_HEADER = "entry.json"
# What zipfile raises on damage depends on the byte that was hit.
_READ_ERRORS = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)


class UnreadableFile(Exception):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"The cache file {path} is unreadable ({cause}) and will not be used.")
        self.path = path


class Header(BaseModel):
    fingerprint: str
    owner: str
    tokens: list[int]
    exact: int
    adapters: Adapters = ()
    block_sizes: list[int]
    # start, stop, origin and block number
    extents: list[tuple[int, int, int, int]]
    window: list[tuple[int, int, int, int]]
    checkpoints: dict[int, int]


@dataclass(frozen=True, eq=False)
class DiskBlock:
    path: Path
    number: int
    size: int
    writing: Future[None] | None

    def load(self) -> RamBlock:
        if self.writing:
            wait([self.writing])
        return RamBlock(np.frombuffer(_read_member(self.path, str(self.number)), np.uint8))


def describe(entry: Entry, fingerprint: str) -> tuple[Header, list[Block]]:
    numbers = {block: number for number, block in enumerate(entry.blocks)}
    header = Header(
        fingerprint=fingerprint,
        owner=entry.owner,
        tokens=entry.tokens.tolist(),
        exact=entry.exact,
        adapters=entry.adapters,
        block_sizes=[block.size for block in numbers],
        extents=[(e.start, e.stop, e.origin, numbers[e.block]) for e in entry.extents],
        window=[(e.start, e.stop, e.origin, numbers[e.block]) for e in entry.window],
        checkpoints={at: numbers[block] for at, block in entry.checkpoints.items()},
    )
    return header, list(numbers)


def entry_in(path: Path, header: Header, writing: Future[None] | None = None) -> Entry:
    blocks = [DiskBlock(path, n, size, writing) for n, size in enumerate(header.block_sizes)]
    return Entry(
        header.owner,
        np.array(header.tokens, np.int32),
        header.exact,
        header.adapters,
        extents=[
            Extent(start, stop, origin, blocks[n]) for start, stop, origin, n in header.extents
        ],
        window=[Extent(start, stop, origin, blocks[n]) for start, stop, origin, n in header.window],
        checkpoints={at: blocks[number] for at, number in header.checkpoints.items()},
    )


def write_file(path: Path, header: Header, blocks: list[Block]) -> None:
    # mkstemp makes the file readable by its owner only.
    descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_HEADER, header.model_dump_json())
            for number, block in enumerate(blocks):
                archive.writestr(str(number), block.load().data.data)
        move_into_place(Path(partial), path)
    finally:
        Path(partial).unlink(missing_ok=True)


def read_header(path: Path, fingerprint: str) -> Header:
    try:
        header = Header.model_validate_json(_read_member(path, _HEADER))
    except ValueError as error:
        raise UnreadableFile(path, "it has another format") from error
    if header.fingerprint != fingerprint:
        raise UnreadableFile(path, "it belongs to another model")
    return header


def _read_member(path: Path, name: str) -> bytes:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                raise zipfile.BadZipFile("compressed")
            return archive.read(name)
    except _READ_ERRORS as error:
        raise UnreadableFile(path, error) from error
