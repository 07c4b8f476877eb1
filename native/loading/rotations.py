"""Learns how each layer's keys turn, by watching the model. It knows no architecture."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tapster.native.libllama.context import Context
from tapster.native.libllama.keys import Floats, Rotation
from tapster.native.libllama.saved_state import StateLayout
from tapster.native.loading.lone_tokens import Layer, SelfTestFailed, alone, layers_of

# The angle at each rung tells how many whole turns the next one has made.
_LADDER = (1, 8, 64, 512, 4096, 32768)


def learn_rotations(
    context: Context, layout: StateLayout, tokens: Sequence[int], tolerance: float
) -> list[list[Rotation]]:
    """For each cache and layer. `tokens` are any ordinary ones."""
    ladder = [layers_of(layout, states) for states in alone(context, tokens, (0, *_LADDER))]
    known: list[Rotation] = []

    def rotation(origin: Layer, *rungs: Layer) -> Rotation:
        # Most layers turn like an earlier one, whose keys hold less noise.
        for each in known:
            if _explains(each, origin, rungs, tolerance / 2):
                return each
        known.append(_fit(origin.keys, [rung.keys for rung in rungs]))
        return known[-1]

    return [
        [rotation(*layer) for layer in zip(*cache, strict=True)]
        for cache in zip(*ladder, strict=True)
    ]


def _pairs(keys: Floats, shape: Rotation) -> tuple[NDArray[np.complex64], Floats]:
    """The dimensions that turn, as complex numbers, and the others."""
    heads, count = keys.reshape(-1, shape.head_size), len(shape.speeds)
    turning = heads[:, : 2 * count]
    first, second = (
        np.split(turning, 2, axis=1) if shape.pairs_halves else (turning[:, ::2], turning[:, 1::2])
    )
    return first + 1j * second, heads[:, 2 * count :]


def _misfit(
    origin: Floats, far: Floats, shape: Rotation, angles: NDArray[np.float64] | None
) -> float:
    """With no `angles`, each pair turns by whichever suits it best."""
    (before, fixed_before), (after, fixed_after) = _pairs(origin, shape), _pairs(far, shape)
    angles = np.angle((after * before.conj()).sum(0)) if angles is None else angles
    turned = before * np.exp(1j * angles)
    errors = np.linalg.norm(turned - after), np.linalg.norm(fixed_before - fixed_after)
    return float(np.hypot(*errors) / np.linalg.norm(far))


def _explains(rotation: Rotation, origin: Layer, rungs: Sequence[Layer], tolerance: float) -> bool:
    return origin.keys.shape[1] % rotation.head_size == 0 and all(
        _misfit(origin.keys, rung.keys, rotation, rotation.speeds * distance)
        <= tolerance + 2 * np.sqrt(np.mean(origin.noise(rung) ** 2))
        for distance, rung in zip(_LADDER, rungs, strict=True)
    )


def _shapes(width: int) -> Iterator[Rotation]:
    """The simplest first."""
    for size in (size for size in range(16, 1025, 8) if width % size == 0):
        for pairs in range(4, size // 2 + 1, 4):
            yield Rotation(size, True, np.zeros(pairs))
            yield Rotation(size, False, np.zeros(pairs))


def _fit(origin: Floats, rungs: Sequence[Floats]) -> Rotation:
    if not (shapes := list(_shapes(origin.shape[1]))):
        raise SelfTestFailed("its keys have a shape that Tapster does not know")
    errors = np.array([_misfit(origin, rungs[-1], shape, None) for shape in shapes])
    shape = shapes[int(np.argmax(errors <= 1.1 * errors.min()))]
    speeds, before = np.zeros(len(shape.speeds)), _pairs(origin, shape)[0].conj()
    for distance, keys in zip(_LADDER, rungs, strict=True):
        turn = (_pairs(keys, shape)[0] * before).sum(0)
        speeds += np.angle(turn * np.exp(-1j * speeds * distance)) / distance
    return replace(shape, speeds=speeds)
