"""An entry as files: one that lists its tokens and blocks, and one for each block.

Each file starts with a checksum of its name and its content.
"""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, Field

from tapster.native.adapters import Adapters
from tapster.native.arrays import Bytes
from tapster.native.cache.blocks import Block, Extent, RamBlock
from tapster.native.cache.disk.file_names import PARTIAL_SUFFIX
from tapster.native.cache.entry import Entry
from tapster.native.cache.planning.changes.lineage import Lineage
from tapster.native.replacing import move_into_place

CHECKSUM_BYTES = 4
BlockName = Annotated[str, Field(pattern=r"^[\w-]+\.cells$")]


class UnreadableFile(Exception):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"The cache file {path} is unreadable ({cause}) and will not be used.")
        self.path = path


class Header(BaseModel):
    fingerprint: str
    owner: str
    tokens: list[int]
    exact: int
    prompt_length: int | None
    adapters: Adapters
    lineage: Lineage
    block_sizes: dict[BlockName, int]
    # start, stop, origin and block
    extents: list[tuple[int, int, int, str]]
    window: list[tuple[int, int, int, str]]
    checkpoints: dict[int, str]


@dataclass(frozen=True, eq=False)
class DiskBlock:
    path: Path
    size: int
    # The blocks that are still waiting to be written, by their files.
    unwritten: Mapping[Path, Block]
    # For each block in RAM that a file holds, its file. Such a block is not written again.
    copies: WeakKeyDictionary[Block, Path]

    def load(self) -> RamBlock:
        if waiting := self.unwritten.get(self.path):
            return waiting.load()
        block = RamBlock(_read(self.path))
        self.copies[block] = self.path
        return block


def describe(entry: Entry, fingerprint: str, paths: Mapping[Block, Path]) -> Header:
    return Header(
        fingerprint=fingerprint,
        owner=entry.owner,
        tokens=entry.tokens.tolist(),
        exact=entry.exact,
        prompt_length=entry.prompt_length,
        adapters=entry.adapters,
        lineage=entry.lineage,
        block_sizes={path.name: block.size for block, path in paths.items()},
        extents=[(e.start, e.stop, e.origin, paths[e.block].name) for e in entry.extents],
        window=[(e.start, e.stop, e.origin, paths[e.block].name) for e in entry.window],
        checkpoints={at: paths[block].name for at, block in entry.checkpoints.items()},
    )


def entry_of(header: Header, blocks: Mapping[str, Block]) -> Entry:
    return Entry(
        header.owner,
        np.array(header.tokens, np.int32),
        header.exact,
        header.adapters,
        extents=[Extent(a, b, origin, blocks[name]) for a, b, origin, name in header.extents],
        window=[Extent(a, b, origin, blocks[name]) for a, b, origin, name in header.window],
        checkpoints={at: blocks[name] for at, name in header.checkpoints.items()},
        prompt_length=header.prompt_length,
        lineage=header.lineage,
    )


def _checksum(path: Path, data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(path.name.encode())).to_bytes(CHECKSUM_BYTES)


def write(path: Path, data: bytes | memoryview) -> None:
    partial = path.with_suffix(PARTIAL_SUFFIX)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(path, data))
            file.write(data)
        move_into_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path) -> Bytes:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UnreadableFile(path, error.strerror) from error
    data = memoryview(raw)[CHECKSUM_BYTES:]
    if raw[:CHECKSUM_BYTES] != _checksum(path, data):
        raise UnreadableFile(path, "it is damaged, or has another format")
    return np.frombuffer(data, np.uint8)


def read_header(path: Path) -> Header:
    try:
        return Header.model_validate_json(_read(path).tobytes())
    except ValueError as error:
        raise UnreadableFile(path, "it has another format") from error
