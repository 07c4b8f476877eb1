"""Holds the wait for a first token against bare decoding, and against earlier versions of Tapster.

Bare decoding is one call of llama.cpp on as many tokens, at the end of as long a context.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bench.cache_runs import Bench, evaluated, new_in, seconds
from bench.replay import FirstToken, play, tokens_of
from bench.traces import CONTEXT, Turn, read_trace
from tapster.native.libllama.context import Slice
from tapster.native.loading.hardware import default_threads
from tests.support.models import smol_model
from tests.support.rig import Rig
from tests.support.server import ServerProcess

_TRACES = ("growing", "overflow", "lorebook", "group", "chat-api", "edits", "moving-note")

# After a turn a server copies the chat to RAM, which would slow the next one's.
_SETTLE_SECONDS = 0.2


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


def _earlier(bench: Bench, python: Path) -> ServerProcess:
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    command = [python, "-m", "tapster.proxy", "--data-dir", folder, "--no-heal"]
    return ServerProcess([*command, *bench.flags(smol_model())], folder)


def _ratios(own: list[FirstToken], other: list[FirstToken]) -> str:
    turns = np.median([one.seconds / two.seconds for one, two in zip(own, other, strict=True)])
    tokens = evaluated(own) / evaluated(other)
    return f"sum {seconds(own) / seconds(other):.2f}, median turn {turns:.2f}, tokens {tokens:.2f}"


def _round(
    bench: Bench, bare: Bare, chat: list[Turn], pythons: list[Path]
) -> tuple[list[list[FirstToken]], list[tuple[float, float]]]:
    """Each server's turns, and each turn's bare seconds for its evaluated and its new tokens."""
    bare_seconds = []
    with ExitStack() as stack:
        ours = stack.enter_context(bench.ours(smol_model(), noticed_seconds=0.2))
        servers = [ours, *(stack.enter_context(_earlier(bench, python)) for python in pythons)]
        results = {server: [] for server in servers}
        for server in servers:
            play(server, chat[0])
        for turn, new in zip(chat[1:], new_in(ours, chat), strict=True):
            # Each goes first as often as the others.
            for server in (servers := [*servers[1:], servers[0]]):
                results[server].append(play(server, turn))
                time.sleep(_SETTLE_SECONDS)
            length, count = len(tokens_of(ours, turn.prompt)), results[ours][-1].timings["prompt_n"]
            bare_seconds.append((bare.seconds(count, length), bare.seconds(new, length)))
    return list(results.values()), bare_seconds


def _fastest(rounds: tuple[list[FirstToken], ...]) -> list[FirstToken]:
    """A busy machine only ever adds time, so each turn counts with its best round."""
    return [min(tries, key=lambda each: each.seconds) for tries in zip(*rounds, strict=True)]


def compare(
    bench: Bench, bare: Bare, chat: list[Turn], pythons: list[Path], rounds: int
) -> list[str]:
    played, bare_seconds = zip(
        *(_round(bench, bare, chat, pythons) for _ in range(rounds)), strict=True
    )
    own, *others = map(_fastest, zip(*played, strict=True))
    shares = [f"{1 - total / seconds(own):.0%}" for total in np.min(bare_seconds, 0).sum(0)]
    return [f"{seconds(own):.1f}", *shares, *(_ratios(own, other) for other in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_TRACES)
    parser.add_argument("--turns", type=int, help="stop each trace early")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, nargs="*", default=[], metavar="PYTHON")
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    print(
        "| trace | wait, s | beyond the tokens evaluated | beyond the new ones | of the others' |"
    )
    with (
        tempfile.TemporaryDirectory() as scratch,
        Rig(smol_model(), ctx_size=CONTEXT, threads=options.threads) as rig,
    ):
        bench, bare = Bench(Path(scratch), options.threads), Bare(rig)
        for name in options.names:
            chat = read_trace(name)[: options.turns]
            cells = compare(bench, bare, chat, options.against, options.rounds)
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
