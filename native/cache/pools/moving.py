"""Writes saved cells anew at other positions, on a thread of its own.

One block is prepared while the one before it is restored.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tapster.native.arrays import Bytes
from tapster.native.cache.blocks import Extent
from tapster.native.libllama.keys import KeyTurner, Rotation
from tapster.native.libllama.saved_state import StateLayout
from tapster.native.meters import Meter

# For each cache, and each of its layers.
Rotations = Sequence[Sequence[Rotation]]


class Mover:
    def __init__(self, threads: int, meter: Meter) -> None:
        self._turner, self._meter = KeyTurner(threads), meter
        self._worker = ThreadPoolExecutor(1, "tapster-mover")
        # They are used in turn, and kept, as memory is slow the first time that it is written.
        self._rooms = [np.empty(0, np.uint8)] * 2

    def close(self) -> None:
        self._worker.shutdown()
        self._turner.close()

    def moved(
        self, extents: Sequence[Extent], layout: StateLayout, rotations: Rotations
    ) -> Iterator[Bytes]:
        """For each, a state with just its cells at its positions. Asking for the next spoils it."""
        jobs = (self._worker.submit(self._move, extent, layout, rotations) for extent in extents)
        job = next(jobs, None)
        while job:
            started, following = time.perf_counter(), next(jobs, None)
            data, is_new = job.result()
            self._meter.record(len(data) * is_new, time.perf_counter() - started)
            yield data
            job = following

    def _move(
        self, extent: Extent, layout: StateLayout, rotations: Rotations
    ) -> tuple[Bytes, bool]:
        data, distance = extent.block.load().data, extent.start - extent.origin
        saved = layout.parse(data)
        kept = [cells.between(extent.origin, extent.unmoved.stop) for cells in saved.caches]
        saved = replace(saved, caches=kept)
        if not distance and saved.size == len(data):
            return data, False
        self._rooms.reverse()
        if len(self._rooms[0]) < saved.size:
            self._rooms[0] = np.empty(len(data), np.uint8)
        data = saved.pack(self._rooms[0], with_keys=not distance)
        if distance:
            for old, new, layers in zip(kept, layout.parse(data).caches, rotations, strict=True):
                new.renumber(distance)
                self._turner.turn(old, new, layers, distance)
        return data, True
