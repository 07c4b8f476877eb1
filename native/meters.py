"""Learns what work costs on this machine, by timing it as it is done."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from tapster.native.memory import MIB

# From this size on, a GPU is sent the weights that are in RAM, and a step has another price.
LONG_STEP = 32
_REMEMBERED = 5
# A shorter copy says little about the price of a byte.
_TELLING_BYTES = 4 * MIB
# Deep in a chat, a token costs up to this many times the mean. That is no price of its step.
_DEPTH_SPREAD = 2


@dataclass(frozen=True)
class Price:
    """In seconds, for each call and for each token or byte."""

    call: float = 0
    unit: float = 0

    def of(self, units: float, calls: int = 1) -> float:
        return calls * self.call + units * self.unit if units else 0


class Meter:
    def __init__(self, assumed: Price | None = None, telling: int = 1) -> None:
        """`assumed` holds until a call of `telling` units has been timed."""
        self._assumed, self._telling = assumed, telling
        # Seconds for each unit, and the units, by the size's order of magnitude.
        self._samples = defaultdict[int, deque[tuple[float, int]]](
            lambda: deque(maxlen=_REMEMBERED)
        )
        self.largest = 0

    def record(self, units: int, seconds: float) -> None:
        if units and seconds > 0:
            self._samples[units.bit_length()].append((seconds / units, units))
            self.largest = max(self.largest, units)

    @contextmanager
    def timing(self, units: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.record(units, time.perf_counter() - started)

    def _usual(self, magnitude: int) -> tuple[float, int]:
        """The lower median, as a first call may compile kernels or wait for a page."""
        samples = sorted(self._samples[magnitude])
        return samples[(len(samples) - 1) // 2]

    @property
    def price(self) -> Price | None:
        if self.largest < self._telling:
            return self._assumed
        (dear, few), (rate, many) = map(self._usual, (min(self._samples), max(self._samples)))
        call = min(max(0, few * (dear - _DEPTH_SPREAD * rate)), 0.9 * many * rate)
        return Price(call, rate - call / many)


@cache
def _memory_copy() -> Price:
    source, timed = np.ones(_TELLING_BYTES, np.uint8), Meter()
    for _ in range(3):
        with timed.timing(source.nbytes):
            source.copy()
    return timed.price or Price()


def _copy_meter() -> Meter:
    """Nothing is faster than a plain copy, so each kind is tried before it is found too dear."""
    return Meter(_memory_copy(), _TELLING_BYTES)


@dataclass
class Meters:
    step: Meter = field(default_factory=Meter)
    short_step: Meter = field(default_factory=Meter)
    # From the pool to RAM, back, to another position, and from the disk.
    save: Meter = field(default_factory=_copy_meter)
    restore: Meter = field(default_factory=_copy_meter)
    turn: Meter = field(default_factory=_copy_meter)
    read: Meter = field(default_factory=_copy_meter)

    def record_step(self, tokens: int, seconds: float) -> None:
        (self.step if tokens >= LONG_STEP else self.short_step).record(tokens, seconds)
