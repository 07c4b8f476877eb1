"""What planning and shifting cost on their own."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.traces import CONTEXT
from tapster.native.cache.matching import anchors_of
from tapster.native.cache.plan import Source, SpliceRules, Tier
from tapster.native.cache.planner import plan_reuse
from tapster.native.libllama.context import Slice
from tests.support.rig import Rig

_LONG_PROMPT = 32_000
_STORED = 20


def median_seconds(work: Callable[[], object], repeats: int = 15) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def planning_seconds(*, related: bool) -> float:
    """With `related`, all stored chats are versions of the prompt's, which is the most work."""
    chance = random.Random(0)

    def text(count: int) -> list[int]:
        return chance.choices(range(49_152), k=count)

    def version(tokens: list[int]) -> np.ndarray:
        changed = list(tokens)
        for _ in range(3):
            at = chance.randrange(len(changed))
            changed[at : at + 100] = text(100)
        return np.array(changed[:400] + changed[400 + chance.randrange(2000) :], np.int32)

    chat = text(_LONG_PROMPT + 1000)
    stored = [version(chat if related or not n else text(len(chat))) for n in range(_STORED)]
    sources = [Source(tokens, anchors_of(tokens), len(tokens), Tier.RAM) for tokens in stored]
    prompt = np.array([*version(chat), *text(1000)][:_LONG_PROMPT], np.int32)
    assert plan_reuse(prompt, sources, SpliceRules()).reused > 0.9 * len(prompt)
    return median_seconds(lambda: plan_reuse(prompt, sources, SpliceRules()))


def shift_seconds(model: Path, threads: int) -> float:
    """llama.cpp turns the whole pool's keys inside the next decode, so no reply can time it."""
    with Rig(model, ctx_size=CONTEXT, threads=threads) as rig:
        context = rig.context

        def step(distance: int) -> None:
            context.shift(0, distance)
            context.decode([Slice(0, context.length(0), np.zeros(1, np.int32))])

        step(0)
        return median_seconds(lambda: step(1)) - median_seconds(lambda: step(0))
