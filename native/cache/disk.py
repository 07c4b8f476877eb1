"""The disk tier: one folder of entries for all models, under one budget."""

import logging
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from tapster.native.cache import disk_file
from tapster.native.cache.blocks import Block
from tapster.native.cache.disk_file import Header, UnreadableFile
from tapster.native.cache.entry import Entry
from tapster.native.cache.file_names import PARTIAL_SUFFIX, SUFFIX, new_path

log = logging.getLogger(__name__)

# Shorter chats are evaluated faster than they are worth keeping.
SHORTEST_ENTRY = 128
# Enough old versions for the other speakers of a small group.
SUPERSEDED_KEPT = 3
# Every entry is a candidate in every plan.
_MOST_FILES = 256


class Disk:
    def __init__(self, folder: Path, fingerprint: str, budget: int) -> None:
        self._folder, self._fingerprint, self._budget = folder, fingerprint, budget
        self._writer = ThreadPoolExecutor(1, "tapster-disk")
        self._writing: Future[None] | None = None
        self._sizes: dict[Path, int] = {}
        self._last_used: dict[Path, int] = {}
        self.entries: dict[Path, Entry] = {}
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for leftover in folder.glob(f"*{PARTIAL_SUFFIX}"):
            self.delete(leftover)
        for path in sorted(folder.glob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime_ns):
            self._adopt(path)
        self._make_room(0, sys.maxsize)

    def _adopt(self, path: Path) -> None:
        self._sizes[path], self._last_used[path] = path.stat().st_size, path.stat().st_mtime_ns
        if path.name.startswith(self._fingerprint):
            try:
                header = disk_file.read_header(path, self._fingerprint)
            except UnreadableFile as error:
                self.discard(error)
            else:
                self.entries[path] = disk_file.entry_in(path, header)

    def write(self, entry: Entry) -> None:
        """Starts to write a fully saved entry, which can be planned with at once."""
        entry.written_to_disk = True
        header, blocks = disk_file.describe(entry, self._fingerprint)
        # The blocks, the zip's two records of each, and the tokens as text.
        size = sum(header.block_sizes) + 256 * len(blocks) + 8 * len(header.tokens) + 1024
        if len(entry.tokens) < SHORTEST_ENTRY or size > self._budget:
            return
        # One write at a time, or evicted entries would pile up in RAM.
        self.finish_writing()
        if not self._make_room(size, 0 if entry.superseded else entry.last_used):
            return
        path = new_path(self._folder, self._fingerprint, entry.owner)
        self._writing = self._writer.submit(_write_or_warn, path, header, blocks, entry.last_used)
        self._sizes[path], self._last_used[path] = size, entry.last_used
        self.entries[path] = disk_file.entry_in(path, header, self._writing)
        self.entries[path].superseded = entry.superseded

    def _make_room(self, size: int, last_used: int) -> bool:
        """Only old versions, and files last used before this, are deleted for it."""
        by_age = sorted(self._sizes, key=self._last_used.__getitem__)
        superseded = [p for p in by_age if p in self.entries and self.entries[p].superseded]
        older = [p for p in by_age if p not in superseded and self._last_used[p] <= last_used]
        for path in superseded[:-SUPERSEDED_KEPT]:
            self.delete(path)

        def has_room() -> bool:
            return (
                sum(self._sizes.values()) + size <= self._budget and len(self._sizes) < _MOST_FILES
            )

        for path in (*superseded, *older):
            if not has_room():
                self.delete(path)
        return has_room()

    def forget(self, owner: str) -> None:
        self.finish_writing()
        for path in [path for path, entry in self.entries.items() if entry.owner == owner]:
            self.delete(path)

    def discard(self, error: UnreadableFile) -> None:
        log.warning("%s", error)
        self.delete(error.path)

    def delete(self, path: Path) -> None:
        self._sizes.pop(path, None)
        self._last_used.pop(path, None)
        self.entries.pop(path, None)
        # A file that cannot be deleted is no reason to fail a request.
        with suppress(OSError):
            path.unlink()

    def finish_writing(self) -> None:
        if self._writing:
            wait([self._writing])

    def close(self) -> None:
        self._writer.shutdown()


def _write_or_warn(path: Path, header: Header, blocks: list[Block], last_used: int) -> None:
    try:
        disk_file.write_file(path, header, blocks)
        # The latest chat is written first, and must still count as the latest after a restart.
        os.utime(path, ns=(last_used, last_used))
    except OSError as error:
        log.warning(
            "A chat's cache was not written to %s: %s. Free some space, or set --cache-disk 0.",
            path.parent,
            error,
        )
