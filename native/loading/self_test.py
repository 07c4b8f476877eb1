"""Proves on a few tokens that moved keys are those which the model computes at their new place."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from tapster.native.arrays import Bytes
from tapster.native.cache.blocks import Extent, RamBlock
from tapster.native.cache.pools.editing import StateEditor
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.saved_state import StateLayout
from tapster.native.loading.lone_tokens import SelfTestFailed, alone, layers_of, misfit

_FROM, _TO = 77, 20_077
# The misfit that rounding to each type of key explains.
_ROUNDING = {"f32": 0.0, "f16": 0.0, "bf16": 0.01, "q8_0": 0.03, "q5_1": 0.13, "q5_0": 0.13}
_COARSEST_ROUNDING = 0.22
# For a GPU's coarse sines of large angles. A wrong rotation gives 0.5 or more.
_MARGIN = 0.05
# Attention sinks and the choice of experts make much of a little rounding. More than this is no
# noise, but a model that knows its position in some other way.
_MOST_NOISE = 0.1
# Keys that stay where they are may change by no more than their rounding.
_UNCHANGED = 0.002


def tolerance(key_type: str) -> float:
    return _ROUNDING.get(key_type, _COARSEST_ROUNDING) + _MARGIN


class SelfTest:
    """Its checks raise `SelfTestFailed` with the reason."""

    def __init__(
        self, context: Context, layout: StateLayout, tokens: Sequence[int], key_type: str
    ) -> None:
        self._context, self._layout, self._token = context, layout, tokens[0]
        self._tolerance = tolerance(key_type)
        self._before, self._after = alone(context, tokens, (_FROM, _TO))

    def check_editor(self, editor: StateEditor) -> None:
        extents = [Extent(_TO, _TO + 1, _FROM, RamBlock(data)) for data in self._before]
        moved = [data.copy() for data in editor.moved(extents)]
        try:
            self._context.restore(0, moved[0])
        finally:
            self._context.clear()
        self._compare(moved, self._after, self._tolerance)

    def check_shift(self) -> None:
        """libllama turns all keys of the pool, and under YaRN it may rescale them as well."""
        context = self._context
        try:
            for data in self._before:
                for sequence in (0, 1):
                    context.restore(2, data)
                    context.hand_over(2, sequence)
            context.shift(0, _TO - _FROM)
            context.decode([Slice(2, 0, np.array([self._token], np.int32))])
            moved, unmoved = context.save(0), context.save(1)
        finally:
            context.clear()
        self._compare([moved], self._after, self._tolerance)
        self._compare([unmoved], self._before, self._tolerance - _MARGIN + _UNCHANGED)

    def _compare(self, found: Sequence[Bytes], wanted: Sequence[Bytes], allowed: float) -> None:
        layers = (chain(*layers_of(self._layout, states)) for states in (found, wanted))
        for ours, theirs in zip(*layers, strict=True):
            errors = misfit(ours.keys, theirs.keys)
            unexplained = errors - 2 * np.minimum(ours.noise(theirs), _MOST_NOISE)
            # A wrong rotation spoils every token, and another expert only some.
            if not unexplained.min() <= allowed:
                raise SelfTestFailed(f"moved keys were off by {errors.min():.0%} in a self-test")
