"""The disk tier: one folder of entries for all models, under one budget.

A thread of its own writes the files in order, and the engine's thread never waits for it.
"""

import logging
import os
import sys
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tapster.native.cache.blocks import Block
from tapster.native.cache.disk import disk_file
from tapster.native.cache.disk.disk_file import CHECKSUM_BYTES, DiskBlock, Header, UnreadableFile
from tapster.native.cache.disk.file_names import (
    BLOCK_SUFFIX,
    PARTIAL_SUFFIX,
    SUFFIX,
    has_expired,
    new_path,
)
from tapster.native.cache.entry import Entry

log = logging.getLogger(__name__)

# Shorter chats are evaluated faster than they are worth keeping.
SHORTEST_ENTRY = 128
# Every entry is a candidate in every plan.
_MOST_ENTRIES = 256
# Chats that leave RAM faster than a disk takes them would pile up, so past this they are dropped.
_MOST_UNWRITTEN_BYTES = 2**30


class _Stored(NamedTuple):
    """An entry of any model."""

    # Of its own file and its blocks' files.
    sizes: Mapping[Path, int]
    last_used: int


class Disk:
    def __init__(self, folder: Path, fingerprint: str, budget: int) -> None:
        self._folder, self._fingerprint, self._budget = folder, fingerprint, budget
        self._writer = ThreadPoolExecutor(1, "tapster-disk")
        self._writing: Future[None] | None = None
        self._unwritten: dict[Path, Block] = {}
        self._stored: dict[Path, _Stored] = {}
        self._copies: WeakKeyDictionary[Block, Path] = WeakKeyDictionary()
        # This model's.
        self.entries: dict[Path, Entry] = {}
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in sorted(folder.glob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime_ns):
            self._adopt(path)
        leftovers = {*folder.glob(f"*{PARTIAL_SUFFIX}"), *folder.glob(f"*{BLOCK_SUFFIX}")}
        _unlink(leftovers - self._files.keys())
        self.delete_expired()
        self._make_room({}, sys.maxsize)

    def _adopt(self, path: Path) -> None:
        try:
            header = disk_file.read_header(path)
        except UnreadableFile as error:
            log.debug("%s", error)
            _unlink([path])
        else:
            self._list(path, header, path.stat().st_size, path.stat().st_mtime_ns)

    def _list(self, path: Path, header: Header, size: int, last_used: int) -> None:
        self._stored[path] = _Stored(self._sizes(path, header, size), last_used)
        if header.fingerprint == self._fingerprint:
            blocks = {
                name: DiskBlock(self._folder / name, size, self._unwritten, self._copies)
                for name, size in header.block_sizes.items()
            }
            self.entries[path] = entry = disk_file.entry_of(header, blocks)
            entry.file, entry.last_used = path, last_used

    def _sizes(self, path: Path, header: Header, size: int) -> dict[Path, int]:
        blocks = header.block_sizes.items()
        return {path: size} | {self._folder / name: n + CHECKSUM_BYTES for name, n in blocks}

    @property
    def _files(self) -> dict[Path, int]:
        return {path: size for each in self._stored.values() for path, size in each.sizes.items()}

    def write(self, entry: Entry) -> None:
        """Starts to write a fully saved entry in place of its earlier versions.

        It can be planned with at once.
        """
        entry.written_to_disk = True
        backlog = sum(block.size for block in list(self._unwritten.values()))
        if len(entry.tokens) < SHORTEST_ENTRY or backlog > _MOST_UNWRITTEN_BYTES:
            return
        self.delete_expired()
        files = self._files
        paths = {block: self._copies.get(block) for block in entry.blocks}
        held = {
            block: path
            for block, path in paths.items()
            if path in files and (path in self._unwritten or path.exists())
        }
        new = {block: self._new_path(entry, BLOCK_SUFFIX) for block in paths.keys() - held}
        path, header = (
            self._new_path(entry, SUFFIX),
            disk_file.describe(entry, self._fingerprint, held | new),
        )
        text = header.model_dump_json().encode()
        sizes = self._sizes(path, header, len(text) + CHECKSUM_BYTES)
        self.supersede(entry)
        if sum(sizes.values()) > self._budget or not self._make_room(sizes, entry.last_used):
            self._unlink(set(held.values()) - self._files.keys())
            return
        self._copies.update(new)
        self._unwritten |= {file: block for block, file in new.items()}
        self._writing = self._writer.submit(self._write, path, text, new, sizes, entry.last_used)
        self._list(path, header, sizes[path], entry.last_used)
        entry.file = path

    def _new_path(self, entry: Entry, suffix: str) -> Path:
        return new_path(self._folder, self._fingerprint, entry.owner, suffix)

    def supersede(self, entry: Entry) -> None:
        """Its file, if it has one, goes at the next write."""
        if entry.file in self.entries:
            self.entries[entry.file].superseded = True

    def _make_room(self, needed: Mapping[Path, int], last_used: int) -> bool:
        """Only old versions, and entries last used before this, are deleted for it."""

        def has_room() -> bool:
            size = sum({**self._files, **needed}.values())
            return size <= self._budget and len(self._stored) < _MOST_ENTRIES

        for path in [path for path, entry in self.entries.items() if entry.superseded]:
            self.delete(path, needed)
        for path in sorted(self._stored, key=lambda path: self._stored[path].last_used):
            if has_room() or self._stored[path].last_used > last_used:
                break
            self.delete(path, needed)
        return has_room()

    def delete_expired(self) -> None:
        for path in [path for path, each in self._stored.items() if has_expired(each.last_used)]:
            self.delete(path)

    def forget(self, owner: str | None) -> None:
        """With no owner, everyone's. The files have gone once the writing has finished."""
        for path in list(self._stored):
            if owner is None or (path in self.entries and self.entries[path].owner == owner):
                self.delete(path)

    def discard(self, error: UnreadableFile) -> None:
        log.warning("%s", error)
        for path in [path for path, each in self._stored.items() if error.path in each.sizes]:
            self.delete(path)

    def delete(self, path: Path, spared: Collection[Path] = ()) -> None:
        """With the blocks that no other entry has."""
        self.entries.pop(path, None)
        files = self._stored.pop(path).sizes
        self._unlink(files.keys() - self._files.keys() - set(spared))

    def _unlink(self, paths: Collection[Path]) -> None:
        if self.is_writing:
            self._writing = self._writer.submit(_unlink, paths)
        else:
            _unlink(paths)

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def _write(
        self,
        path: Path,
        header: bytes,
        new: Mapping[Block, Path],
        files: Collection[Path],
        last_used: int,
    ) -> None:
        try:
            _write_or_warn(path, header, new, files, last_used)
        finally:
            for file in new.values():
                del self._unwritten[file]

    def finish_writing(self) -> None:
        """Safe on any thread."""
        if self._writing:
            wait([self._writing])

    def close(self) -> None:
        self._writer.shutdown()


def _unlink(paths: Collection[Path]) -> None:
    for path in paths:
        # A file that cannot be deleted is no reason to fail a request.
        with suppress(OSError):
            path.unlink()


def _write_or_warn(
    path: Path, header: bytes, new: Mapping[Block, Path], files: Collection[Path], last_used: int
) -> None:
    try:
        for block, block_path in new.items():
            disk_file.write(block_path, block.load().data.data)
        disk_file.write(path, header)
        # The latest chat is written first, and must still count as the latest after a restart.
        for file in files:
            is_shared = file != path and file not in new.values()
            when = max(last_used, file.stat().st_mtime_ns) if is_shared else last_used
            os.utime(file, ns=(when, when))
    except OSError as error:
        _unlink(new.values())
        log.warning(
            "A chat's cache was not written to %s: %s. Free some space, or set --cache-disk 0.",
            path.parent,
            error,
        )
