"""Decides which layers go on which GPU, and how long the context is. It needs no model.

Whatever does not fit gives way in this order: requests at once, a longer context than the usual
one, the experts of a mixture-of-experts model, the usual context, and then whole layers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise

from tapster.native.memory import USUAL_PARALLEL, MemoryUse, Placement

USUAL_CONTEXT = 8192
# As llama-server's.
_SHORTEST_CONTEXT, _CONTEXT_STEP = 4096, 256
# Other programs need the RAM too, whereas a GPU's own memory would stay empty.
_LONGEST_IN_RAM = 32768


@dataclass(frozen=True)
class ModelShape:
    # With the output layer.
    layers: int
    trained_context: int
    has_experts: bool = False


@dataclass(frozen=True)
class Chosen:
    """What the user has fixed. The rest is decided here."""

    context: int | None = None
    gpu_layers: int | None = None
    split: tuple[float, ...] = ()
    cpu_experts: frozenset[int] | None = None
    parallel: int | None = None


@dataclass(frozen=True)
class Budget:
    """The bytes that may be used."""

    gpus: tuple[int, ...]
    ram: int
    # The GPUs whose memory is a part of that RAM.
    shared: frozenset[int] = frozenset()

    def in_ram(self, use: MemoryUse) -> int:
        return use.ram.total + sum(use.gpus[gpu].total for gpu in self.shared)


def share_out(layers: int, shares: Sequence[float]) -> tuple[int, ...]:
    """As llama.cpp divides layers by a --tensor-split."""
    shares = shares if any(shares) else [1] * len(shares)
    ends = [min(layers, math.ceil(layers * end / sum(shares))) for end in accumulate(shares)]
    return tuple(end - start for start, end in pairwise([0, *ends]))


def as_chosen(model: ModelShape, chosen: Chosen, budget: Budget) -> Placement:
    """With nothing measured: the usual context, and every layer unless the user chose fewer."""
    layers = model.layers if chosen.gpu_layers is None else min(model.layers, chosen.gpu_layers)
    return Placement(
        chosen.context or min(model.trained_context, USUAL_CONTEXT),
        share_out(layers, chosen.split or budget.gpus),
        chosen.cpu_experts or frozenset(),
        chosen.parallel or 1,
    )


def _most(excess: Callable[[int], int], least: int, most: int) -> int:
    """The largest number whose excess is not positive, or `least`. Memory grows almost evenly."""
    if excess(most) <= 0:
        return most
    if excess(least) > 0:
        return least
    spans = [math.inf, math.inf]
    while (span := most - least) > 1:
        guess = least + span * -excess(least) // (excess(most) - excess(least))
        # Where two GPUs grow at different rates, a straight line would only creep nearer.
        guess = least + span // 2 if 2 * span > spans[-2] else guess
        spans.append(span)
        guess = min(most - 1, max(least + 1, guess))
        least, most = (guess, most) if excess(guess) <= 0 else (least, guess)
    return least


def _with(counts: tuple[int, ...], gpu: int, count: int) -> tuple[int, ...]:
    return (*counts[:gpu], count, *counts[gpu + 1 :])


def _on_gpus(placement: Placement) -> tuple[int, frozenset[int]]:
    return sum(placement.layers), placement.cpu_experts


class Placer:
    def __init__(
        self,
        model: ModelShape,
        chosen: Chosen,
        budget: Budget,
        measure: Callable[[Placement], MemoryUse],
    ) -> None:
        self._model, self._chosen, self._budget = model, chosen, budget
        self._measure = cache(measure)
        self._gpus = range(len(budget.gpus))
        self._blocks = frozenset(range(model.layers - 1))
        self._moves_experts = model.has_experts and chosen.cpu_experts is None

    def place(self) -> Placement:
        whole = placement = as_chosen(self._model, self._chosen, self._budget)
        if self._gpu_excess(whole) > 0:
            is_fixed = self._chosen.gpu_layers is not None
            placement = self._with_fewer_experts(whole) if is_fixed else self._best_shrunk(whole)
        if not self._chosen.context:
            is_whole = _on_gpus(placement) == _on_gpus(whole)
            longest = self._longest(placement) if is_whole else whole.context
            placement = self._lengthen(placement, longest)
        return placement if self._chosen.parallel else self._widen(placement)

    def _excess(self, placement: Placement, gpu: int) -> int:
        return self._measure(placement).gpus[gpu].total - self._budget.gpus[gpu]

    def _overfull(self, placement: Placement) -> list[int]:
        return [g for g in self._gpus if placement.layers[g] and self._excess(placement, g) > 0]

    def _gpu_excess(self, placement: Placement) -> int:
        return max(
            (self._excess(placement, g) for g in self._gpus if placement.layers[g]), default=-1
        )

    def _ram_excess(self, placement: Placement) -> int:
        return self._budget.in_ram(self._measure(placement)) - self._budget.ram

    def _longest(self, placement: Placement) -> int:
        is_in_ram = self._measure(placement).ram.kv or self._budget.shared
        trained = self._model.trained_context
        return min(trained, _LONGEST_IN_RAM) if is_in_ram else trained

    def _lengthen(self, placement: Placement, longest: int) -> Placement:
        if longest <= placement.context:
            return placement

        def longer(steps: int) -> Placement:
            return replace(
                placement, context=min(longest, placement.context + steps * _CONTEXT_STEP)
            )

        steps = math.ceil((longest - placement.context) / _CONTEXT_STEP)
        steps = _most(lambda steps: self._gpu_excess(longer(steps)), 0, steps)
        return longer(_most(lambda steps: self._ram_excess(longer(steps)), 0, steps))

    def _widen(self, placement: Placement) -> Placement:
        """As many requests at once as fit, or as take no more room than one."""

        def excess(parallel: int) -> int:
            wider = replace(placement, parallel=parallel)
            on_gpus = self._gpu_excess(wider) - max(0, self._gpu_excess(placement))
            return max(on_gpus, self._ram_excess(wider) - max(0, self._ram_excess(placement)))

        return replace(placement, parallel=_most(excess, 1, USUAL_PARALLEL))

    def _with_fewer_experts(self, placement: Placement) -> Placement:
        def keeping(count: int) -> Placement:
            return replace(placement, cpu_experts=frozenset(range(len(self._blocks) - count)))

        if not self._moves_experts:
            return placement
        return keeping(_most(lambda n: self._gpu_excess(keeping(n)), 0, len(self._blocks)))

    def _best_shrunk(self, whole: Placement) -> Placement:
        usual = self._shrink(whole)
        is_complete = sum(usual.layers) == self._model.layers
        if is_complete or self._chosen.context or whole.context <= _SHORTEST_CONTEXT:
            return usual
        short = self._shrink(replace(whole, context=_SHORTEST_CONTEXT))
        if sum(short.layers) < self._model.layers and not self._chosen.parallel:
            # A layer more is not worth half the context, unless llama-server would have it.
            short = self._shrink(replace(whole, context=short.context, parallel=USUAL_PARALLEL))
        has_more = sum(short.layers) > sum(usual.layers)
        return replace(short, parallel=whole.parallel) if has_more else usual

    def _shrink(self, whole: Placement) -> Placement:
        moves_experts = self._moves_experts
        lightest = replace(whole, cpu_experts=self._blocks) if moves_experts else whole
        placement = self._fill_by_split(lightest) if self._chosen.split else self._fill(lightest)
        if moves_experts and sum(placement.layers) == self._model.layers:
            for gpu in self._gpus:
                placement = self._return_experts(placement, gpu)
        # Filling one GPU can enlarge the buffers of another.
        while overfull := self._overfull(placement):
            placement = self._relieve(placement, overfull[0], moves_experts=moves_experts)
        return placement

    def _fill_by_split(self, placement: Placement) -> Placement:
        def with_layers(count: int) -> Placement:
            return replace(placement, layers=share_out(count, self._chosen.split))

        return with_layers(_most(lambda n: self._gpu_excess(with_layers(n)), 0, self._model.layers))

    def _fill(self, placement: Placement) -> Placement:
        """The last GPU takes as many layers as it can, then the one before it."""
        placement = replace(placement, layers=(0,) * len(self._gpus))
        for gpu in reversed(self._gpus):
            placement = self._fill_one(placement, gpu)
        return placement

    def _fill_one(self, placement: Placement, gpu: int) -> Placement:
        def with_layers(count: int) -> Placement:
            return replace(placement, layers=_with(placement.layers, gpu, count))

        left = self._model.layers - sum(placement.layers)
        return with_layers(_most(lambda n: self._excess(with_layers(n), gpu), 0, left))

    def _return_experts(self, placement: Placement, gpu: int) -> Placement:
        """Gives a GPU's first layers their experts. It may take layers from the GPUs after it."""
        first = sum(placement.layers[:gpu])

        def with_experts(count: int) -> Placement:
            ends = list(accumulate(placement.layers))
            ends[gpu:] = [max(end, first + count) for end in ends[gpu:]]
            layers = tuple(end - start for start, end in pairwise([0, *ends]))
            experts = placement.cpu_experts - set(range(first, first + count))
            return replace(placement, layers=layers, cpu_experts=experts)

        most = placement.layers[gpu] if self._chosen.split else self._model.layers - first
        most = min(most, len(self._blocks) - first)
        return with_experts(_most(lambda n: self._excess(with_experts(n), gpu), 0, max(0, most)))

    def _relieve(self, placement: Placement, gpu: int, *, moves_experts: bool) -> Placement:
        stop = self._model.layers - sum(placement.layers[gpu + 1 :])
        own = set(range(stop - placement.layers[gpu], stop)) & self._blocks
        if moves_experts and (with_experts := own - placement.cpu_experts):
            return replace(placement, cpu_experts=placement.cpu_experts | {max(with_experts)})
        return replace(placement, layers=_with(placement.layers, gpu, placement.layers[gpu] - 1))
