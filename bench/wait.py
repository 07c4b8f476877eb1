"""Holds the wait for a first token against bare decoding, with and without a pause before it.

Bare decoding is one call of llama.cpp on as many tokens, at the end of as long a context.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.cache_runs import LEARNED, SETTLE_SECONDS, Bench, new_in, wait_out
from bench.replay import play, tokens_of
from bench.traces import CONTEXT, Turn, read_trace
from tapster.native.libllama.context import Slice
from tapster.native.loading.hardware import default_threads
from tests.support.models import smol_model
from tests.support.rig import Rig

_TRACES = ("growing", "overflow", "lorebook", "group", "moving-note")
_HEAD = (
    "| trace | with no pause, s | beyond the tokens evaluated | beyond the new ones "
    "| with a pause, s | beyond the new ones |"
)


class Bare:
    def __init__(self, rig: Rig) -> None:
        self._context, self._context.padding = rig.context, None
        self._tokens = np.arange(100, 100 + CONTEXT, dtype=np.int32)
        self._decode(0, CONTEXT)
        self._full = self._context.save(0)

    def _decode(self, start: int, stop: int) -> None:
        for at in range(start, stop, self._context.batch_size):
            end = min(stop, at + self._context.batch_size)
            self._context.decode([Slice(0, at, self._tokens[at:end], wants_logits=end == stop)])

    def seconds(self, count: int, length: int) -> float:
        self._context.clear()
        self._context.restore(0, self._full)
        self._context.remove(0, length - count)
        started = time.perf_counter()
        self._decode(length - count, length)
        return time.perf_counter() - started


def _round(bench: Bench, bare: Bare, chat: list[Turn], pause: float) -> list[list[float]]:
    """Each turn's seconds: hurried, paused, and bare for the evaluated and for the new tokens."""
    turns = []
    with (
        bench.ours(smol_model()) as hurried,
        bench.ours(smol_model(), pause=pause) as paused,
    ):
        for server in (hurried, paused):
            play(server, chat[0])
        for turn, new in zip(chat[1:], new_in(hurried, chat), strict=True):
            wait_out(paused, pause)
            own = play(hurried, turn)
            time.sleep(SETTLE_SECONDS)
            length = len(tokens_of(hurried, turn.prompt))
            bare_seconds = [bare.seconds(n, length) for n in (own.timings["prompt_n"], new)]
            turns.append([own.seconds, play(paused, turn).seconds, *bare_seconds])
    return turns


def compare(bench: Bench, bare: Bare, chat: list[Turn], pause: float, rounds: int) -> list[str]:
    # A busy machine only ever adds time, so each turn counts with its best round.
    best = np.min([_round(bench, bare, chat, pause) for _ in range(rounds)], axis=0)
    hurried, _, bare_evaluated, bare_new = best.sum(0)
    _, paused, _, bare_learned = best[LEARNED].sum(0)
    return [
        f"{hurried:.1f}",
        f"{1 - bare_evaluated / hurried:.0%}",
        f"{1 - bare_new / hurried:.0%}",
        f"{paused:.1f}",
        f"{1 - bare_learned / paused:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_TRACES)
    parser.add_argument("--turns", type=int, help="stop each trace early")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pause", type=float, default=20, help="seconds between turns")
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    print(_HEAD)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Rig(smol_model(), ctx_size=CONTEXT, threads=options.threads) as rig,
    ):
        bench, bare = Bench(Path(scratch), options.threads), Bare(rig)
        for name in options.names:
            chat = read_trace(name)[: options.turns]
            cells = compare(bench, bare, chat, options.pause, options.rounds)
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
