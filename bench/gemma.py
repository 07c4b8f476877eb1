"""What Gemma 4 31B's cache costs to copy here, and the waits if a GPU read 2,000 tokens/s.

The reader is simulated. The copies are timed on a model with that cache, in this machine's RAM.
"""

import argparse
import random
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bench.traces import BUILT_IN, Turn, read_trace, trace_names
from tapster.native.cache.planning.plan import SpliceRules
from tapster.native.meters import Price
from tests.support.real_shapes import real_shape
from tests.support.rig import Rig
from tests.support.simulated_gpu import SimulatedGpu

CONTEXT, _RAM_MIB, _SCALE, _COLD_TOKENS = 16384, 8192, 160, 8192
_MESSAGE = re.compile(r"<\|im_start\|>(?:user|assistant)\n.*?(?:<\|im_end\|>|$)", re.S)
_SENTENCE = re.compile(r"[^.?!:\n<>]{20,}[.?!]")
_MOST_STRETCH = 8


def _rig(name: str, ram_mib: float) -> Rig:
    cache = {"noticed_seconds": 0.2, "ram_mib": ram_mib}
    return Rig(real_shape(name), cache, ctx_size=CONTEXT, parallel=1, speculate="off")


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def copies() -> dict[str, Price]:
    with _rig("gemma-31b-cache", _RAM_MIB) as rig:
        gpu, cache, sizes = SimulatedGpu(rig), rig.cache, rig.cache.pool.sizes
        prompt = np.random.default_rng(0).integers(100, 40_000, _COLD_TOKENS, np.int32)
        cold = gpu.take_turn(prompt)
        print(f"Copies in a cold prompt: {cold.total() / cold['step'] - 1:.1%} of evaluating.")
        run, times = prompt[: sizes.window - 1], {"plain copy": [], "saving": [], "moving": []}
        for _ in range(11):
            rig.forget(None)
            gpu.take_turn(run[:-1])
            times["saving"].append(_timed(rig.save))
            moved = np.concatenate([[7], run, np.full(40, 7)]).astype(np.int32)
            lease = cache.open(moved, "", CONTEXT, reuse=True, rules=SpliceRules())
            rig.context.decode([seam := lease.next_slice(512, last_apart=False)])
            seconds = _timed(lambda lease=lease, seam=seam: cache.advance(lease, len(seam.tokens)))
            times["moving"].append(seconds * len(run) / lease.moved_tokens)
            cache.close(lease, keep=False)
            times["plain copy"].append(_timed(np.ones(sizes.of_run(len(run)), np.uint8).copy))
        for name, seconds in times.items():
            print(f"{name}: {len(run) / statistics.median(seconds):,.0f} tokens/s")
        return {
            name: getattr(rig.context.meters, name).price for name in ("save", "restore", "turn")
        }


def _stretched(turns: list[Turn], rig: Rig) -> list[Turn]:
    """Each sentence of a message is followed by shuffles of its words, to fill the context."""

    def longer(text: str, times: float) -> str:
        def with_shuffles(sentence: re.Match[str]) -> str:
            words = sentence[0].split()
            chance = random.Random(" ".join(words))
            count = int(times - 1 + chance.random())
            more = (" ".join(chance.sample(words, len(words))) for _ in range(count))
            return " ".join([sentence[0], *more])

        return _SENTENCE.sub(with_shuffles, text)

    def stretch(turn: Turn, times: float) -> Turn:
        prompt = _MESSAGE.sub(lambda message: longer(message[0], times), turn.prompt)
        return replace(turn, prompt=prompt, reply=longer(turn.reply, times))

    def fits(turn: Turn) -> bool:
        return len(rig.vocabulary.tokenize(turn.prompt + turn.reply)) < CONTEXT - 2

    factors = np.arange(_MOST_STRETCH, 1, -0.25)
    times = next(
        times for times in factors if all(fits(stretch(turn, times)) for turn in turns[::-1])
    )
    return [stretch(turn, times) for turn in turns]


def _waits(gpu: SimulatedGpu, rig: Rig, turns: list[Turn], mode: str, *, pauses: bool) -> float:
    rig.forget(None)
    waits = []
    for turn in turns:
        prompt, reply = map(rig.vocabulary.tokenize, (turn.prompt, turn.reply))
        waits.append(gpu.take_turn(prompt, reply, cache_mode=mode).total())
        if pauses:
            rig.heal()
    return sum(waits[1:])


def waits(names: list[str], prices: dict[str, Price]) -> None:
    scaled = {name: replace(price, unit=price.unit * _SCALE) for name, price in prices.items()}
    print("| chat | longest prompt |" + " prefix only, s | auto, s | times faster |" * 2)
    with _rig("gemma-31b-scaled", _RAM_MIB / _SCALE) as rig:
        gpu = SimulatedGpu(rig, copies=scaled)
        rig.heal()
        for name in names:
            turns = _stretched(read_trace(name), rig)
            cells = [name, f"{max(len(rig.vocabulary.tokenize(t.prompt)) for t in turns):,}"]
            for pauses in (False, True):
                exact, auto = (_waits(gpu, rig, turns, m, pauses=pauses) for m in ("exact", "auto"))
                cells += [f"{exact:.1f}", f"{auto:.1f}", f"{exact / auto:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=trace_names(BUILT_IN))
    names = parser.parse_args().names
    waits(names, copies())


if __name__ == "__main__":
    main()
