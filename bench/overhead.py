"""What planning costs on its own."""

import random
import statistics
import time
from collections.abc import Callable

import numpy as np

from bench.traces import chatml, read_trace
from tapster.native.cache.planning.changes.lineage import Lineage
from tapster.native.cache.planning.changes.outline import Outliner
from tapster.native.cache.planning.changes.review import Review, Sender, Version
from tapster.native.cache.planning.matching import anchors_of
from tapster.native.cache.planning.plan import Source, SpliceRules, Tier
from tapster.native.cache.planning.planner import plan_reuse
from tests.support.models import one_layer_model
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


def reviewing_seconds() -> float:
    """To read a prompt of 32,000 tokens, and tell what has changed since the last turn."""
    chance = random.Random(0)
    words = " ".join(turn.reply for turn in read_trace("long")).split()
    texts = (" ".join(chance.choices(words, k=74)) for _ in range(320))
    messages = [chatml(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    with Rig(one_layer_model(), ctx_size=1024) as rig:
        outliner = Outliner(rig.vocabulary.piece, rig.vocabulary.endings)
        old, new = (
            np.array(rig.vocabulary.tokenize(chatml("system", "Card.") + "".join(part)), np.int32)
            for part in (messages[:-2], messages[2:])
        )
        assert len(new) >= _LONG_PROMPT
        versions = [Version(outliner.outline(old[:_LONG_PROMPT]), Lineage())]
        return median_seconds(
            lambda: Review(outliner.outline(new[:_LONG_PROMPT]), versions, Sender())
        )
