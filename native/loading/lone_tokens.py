"""The saved state of tokens that are alone in their sequences, from which the self-tests read.

Such a token attends only to itself. Its position then changes nothing about its keys but their
angle, and nothing about its values. Whatever differs in the values is therefore noise.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tapster.native.arrays import Bytes
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.keys import Floats, as_floats
from tapster.native.libllama.saved_state import CELL_WIDTHS, Cells, StateLayout, Tensor

_SOMEWHERE = 77


class SelfTestFailed(Exception):
    pass


@dataclass(frozen=True)
class Layer:
    """A row for each token."""

    keys: Floats
    # Latent attention has none.
    values: Floats | None

    def noise(self, other: "Layer") -> Floats:
        if self.values is None or other.values is None:
            return np.zeros(len(self.keys), np.float32)
        return misfit(self.values, other.values)


def misfit(found: Floats, wanted: Floats) -> Floats:
    """For each row, as a share of its size."""
    sizes = np.maximum(np.linalg.norm(wanted, axis=1), 1e-30)
    errors: Floats = np.linalg.norm(found - wanted, axis=1) / sizes
    return errors


def learn_layout(context: Context, token: int, caches: int) -> StateLayout:
    context.clear()
    context.decode([Slice(0, _SOMEWHERE, np.array([token, token], np.int32))])
    whole, partial = context.save(0), context.save(0, partial=True)
    context.clear()
    for width, has_values in product(CELL_WIDTHS, (True, False)):
        layout = StateLayout(width, caches, has_values)
        with suppress(ValueError):
            saved = layout.parse(whole)
            is_in_order = all(
                cells.positions.tolist() == [_SOMEWHERE, _SOMEWHERE + 1] for cells in saved.caches
            )
            # Whatever follows the cells must be the recurrent state, and nothing else.
            is_recurrent = saved.recurrent[:8].view(np.int32).tolist() in ([], [1, _SOMEWHERE + 1])
            rest = replace(saved, caches=saved.caches[1:]).pack()
            if is_in_order and is_recurrent and np.array_equal(rest, partial):
                return layout
    raise SelfTestFailed("its saved state has a layout that Tapster does not know")


def alone(context: Context, tokens: Sequence[int], positions: Sequence[int]) -> list[list[Bytes]]:
    """For each position, the state of each token alone there."""
    cases, states = list(product(positions, tokens)), []
    context.clear()
    no_recurrent_state = context.save(0, partial=True)
    for first in range(0, len(cases), context.sequences):
        batch = cases[first : first + context.sequences]
        context.decode(
            [Slice(n, at, np.array([token], np.int32)) for n, (at, token) in enumerate(batch)]
        )
        # A real hybrid's recurrent state is far larger than its keys.
        for number in range(len(batch)):
            context.restore(number, no_recurrent_state, partial=True)
            states.append(context.save(number))
        context.clear()
    return [states[first : first + len(tokens)] for first in range(0, len(states), len(tokens))]


def layers_of(layout: StateLayout, states: Sequence[Bytes]) -> list[list[Layer]]:
    """For each cache."""
    caches = zip(*(layout.parse(data).caches for data in states), strict=True)
    return [[_layer(cache, n) for n in range(len(cache[0].keys))] for cache in caches]


def _layer(states: Sequence[Cells], number: int) -> Layer:
    keys = np.concatenate([as_floats(cells.keys[number], cells.hadamard_size) for cells in states])
    if not states[0].values:
        return Layer(keys, None)
    return Layer(keys, np.concatenate([_values(cells.values[number]) for cells in states]))


def _values(values: Tensor) -> Floats:
    if values.is_transposed:
        values = Tensor(values.head, np.ascontiguousarray(values.data.T).view(np.uint8))
    return as_floats(values, 0)
