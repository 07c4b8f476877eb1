"""Learns how each layer's keys turn, by watching the model. It knows no architecture.

A token that is alone in its sequence attends only to itself. Its position then changes nothing
about its keys but their angle.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Bytes
from tapster.native.cache.blocks import Extent, RamBlock
from tapster.native.cache.pools.editing import StateEditor
from tapster.native.libllama.context import Context, Slice
from tapster.native.libllama.keys import Floats, KeyTurner, Rotation, as_floats
from tapster.native.libllama.saved_state import CELL_WIDTHS, StateLayout

# The angle at each rung tells how many whole turns the next one has made.
_LADDER = (1, 8, 64, 512, 4096, 32768)
_TOKENS = 4
_TESTED_AT, _TESTED_MOVE = 77, 20_000
# The misfit that rounding to each type of key explains. A wrong rotation gives 0.5 or more.
_ROUNDING = {"f32": 0.01, "f16": 0.01, "bf16": 0.02, "q8_0": 0.04, "q5_1": 0.14, "q5_0": 0.14}
_COARSEST_ROUNDING = 0.25


class SelfTestFailed(Exception):
    pass


def learn_editor(
    context: Context, tokens: Sequence[int], turner: KeyTurner, key_type: str, *, has_window: bool
) -> StateEditor:
    """`tokens` are any ordinary ones. Raises `SelfTestFailed` with the reason."""
    tolerance = _ROUNDING.get(key_type, _COARSEST_ROUNDING)
    taught, tested = tokens[:_TOKENS], tokens[-2:]
    try:
        layout = _layout(context, tokens[0], caches=2 if has_window else 1)
        origin, *rungs = (
            _keys(layout, states) for states in _alone(context, taught, (0, *_LADDER))
        )
        rotations = [
            _fit_layers(*cache, tolerance=tolerance) for cache in zip(origin, *rungs, strict=True)
        ]
        before, after = _alone(context, tested, (_TESTED_AT, _TESTED_AT + _TESTED_MOVE))
        context.clear()
        editor = StateEditor(layout, rotations, turner, layout.parse(context.save(0)))
        there = _TESTED_AT + _TESTED_MOVE
        moved = [
            editor.moved(Extent(there, there + 1, _TESTED_AT, RamBlock(data))) for data in before
        ]
        context.restore(0, moved[0])
        caches = zip(_keys(layout, moved), _keys(layout, after), strict=True)
        worst = max(_misfit(*layer) for cache in caches for layer in zip(*cache, strict=True))
    finally:
        context.clear()
    if not worst <= tolerance:
        raise SelfTestFailed(f"moved keys were off by {worst:.0%} in a self-test")
    return editor


def _layout(context: Context, token: int, caches: int) -> StateLayout:
    context.clear()
    context.decode([Slice(0, _TESTED_AT, np.array([token, token], np.int32))])
    whole, partial = context.save(0), context.save(0, partial=True)
    for width, has_values in product(CELL_WIDTHS, (True, False)):
        layout = StateLayout(width, caches, has_values)
        with suppress(ValueError):
            saved = layout.parse(whole)
            is_in_order = all(
                cells.positions.tolist() == [_TESTED_AT, _TESTED_AT + 1] for cells in saved.caches
            )
            # Whatever follows the cells must be the recurrent state, and nothing else.
            is_recurrent = saved.recurrent[:8].view(np.int32).tolist() in ([], [1, _TESTED_AT + 1])
            rest = replace(saved, caches=saved.caches[1:]).pack()
            if is_in_order and is_recurrent and np.array_equal(rest, partial):
                return layout
    raise SelfTestFailed("its saved state has a layout that Tapster does not know")


def _alone(context: Context, tokens: Sequence[int], positions: Sequence[int]) -> list[list[Bytes]]:
    """For each position, the state of each token alone there."""
    cases, states = list(product(positions, tokens)), []
    context.clear()
    no_recurrent_state = context.save(0, partial=True)
    for first in range(0, len(cases), context.sequences):
        batch = cases[first : first + context.sequences]
        context.clear()
        context.decode(
            [Slice(n, at, np.array([token], np.int32)) for n, (at, token) in enumerate(batch)]
        )
        # A real hybrid's recurrent state is far larger than its keys.
        for number in range(len(batch)):
            context.restore(number, no_recurrent_state, partial=True)
            states.append(context.save(number))
    return [states[first : first + len(tokens)] for first in range(0, len(states), len(tokens))]


def _keys(layout: StateLayout, states: Sequence[Bytes]) -> list[list[Floats]]:
    """For each cache and layer, a row for each state."""
    caches = zip(*(layout.parse(data).caches for data in states), strict=True)
    floats = (
        [[as_floats(keys, cells.hadamard_size) for keys in cells.keys] for cells in cache]
        for cache in caches
    )
    return [[np.concatenate(layer) for layer in zip(*cache, strict=True)] for cache in floats]


def _misfit(found: NDArray[np.generic], wanted: NDArray[np.generic]) -> float:
    return float(np.linalg.norm(np.subtract(found, wanted)) / np.linalg.norm(wanted))


def _pairs(keys: Floats, shape: Rotation) -> tuple[NDArray[np.complex64], Floats]:
    """The dimensions that turn, as complex numbers, and the others."""
    heads, count = keys.reshape(-1, shape.head_size), len(shape.speeds)
    turning = heads[:, : 2 * count]
    first, second = (
        np.split(turning, 2, axis=1) if shape.pairs_halves else (turning[:, ::2], turning[:, 1::2])
    )
    return first + 1j * second, heads[:, 2 * count :]


def _unexplained(origin: Floats, far: Floats, shape: Rotation) -> float:
    """The misfit that is left if each pair may turn by any angle."""
    (before, fixed_before), (after, fixed_after) = _pairs(origin, shape), _pairs(far, shape)
    turned = before * np.exp(1j * np.angle((after * before.conj()).sum(0)))
    errors = np.linalg.norm(turned - after), np.linalg.norm(fixed_before - fixed_after)
    return float(np.hypot(*errors) / np.linalg.norm(far))


def _shapes(width: int) -> Iterator[Rotation]:
    """The simplest first."""
    for size in (size for size in range(16, 1025, 8) if width % size == 0):
        for pairs in range(4, size // 2 + 1, 4):
            yield Rotation(size, True, np.zeros(pairs))
            yield Rotation(size, False, np.zeros(pairs))


def _fit_layers(*ladder: Sequence[Floats], tolerance: float) -> list[Rotation]:
    rotations: list[Rotation] = []
    for origin, *rungs in zip(*ladder, strict=True):
        # Most layers are like the one before, which spares the search.
        shape = next((r for r in rotations[-1:] if origin.shape[1] % r.head_size == 0), None)
        if shape is None or _unexplained(origin, rungs[-1], shape) > tolerance / 2:
            shapes = list(_shapes(origin.shape[1]))
            errors = np.array([_unexplained(origin, rungs[-1], shape) for shape in shapes])
            if not shapes:
                raise SelfTestFailed("its keys have a shape that Tapster does not know")
            shape = shapes[int(np.argmax(errors <= 1.1 * errors.min()))]
        speeds, before = np.zeros(len(shape.speeds)), _pairs(origin, shape)[0].conj()
        for distance, keys in zip(_LADDER, rungs, strict=True):
            turn = (_pairs(keys, shape)[0] * before).sum(0)
            speeds += np.angle(turn * np.exp(-1j * speeds * distance)) / distance
        rotations.append(replace(shape, speeds=speeds))
    return rotations
