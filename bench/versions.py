"""Holds this checkout's wait for a first token, with no pause, against another installation's.

Each version runs twice. How far such twins differ shows what the machine's noise alone can do.
"""

import argparse
import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bench.cache_runs import SETTLE_SECONDS, Bench, evaluated, seconds
from bench.replay import FirstToken, play
from bench.traces import BUILT_IN, Turn, read_trace, trace_names
from tapster.native.loading.hardware import default_threads
from tapster.native.settings import CacheSettings
from tests.support.models import smol_model
from tests.support.server import ServerProcess

_HEAD = "| trace | the other, s | this one, s | ratio | ratio of tokens | twins differ by |"


def _other(bench: Bench, python: Path) -> ServerProcess:
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    command = [python, "-m", "tapster", "--data-dir", folder, "--no-heal"]
    return ServerProcess([*command, *bench.flags(smol_model())], folder)


def _own(bench: Bench) -> ServerProcess:
    return bench.ours(smol_model(), noticed_seconds=CacheSettings().noticed_seconds)


def _play_to_all(servers: list[ServerProcess], chat: list[Turn]) -> list[list[FirstToken]]:
    """Each server's turns but the first, which is cold."""
    results, chance = {server: [] for server in servers}, random.Random(0)
    for turn in chat:
        for server in chance.sample(servers, len(servers)):
            results[server].append(play(server, turn))
            time.sleep(SETTLE_SECONDS)
    return [turns[1:] for turns in results.values()]


def _spread(one: list[FirstToken], two: list[FirstToken]) -> float:
    less, more = sorted((seconds(one), seconds(two)))
    return more / less - 1


def compare(bench: Bench, chat: list[Turn], python: Path) -> list[str]:
    with ExitStack() as stack:
        other = stack.enter_context(_other(bench, python))
        own, own_twin = (stack.enter_context(_own(bench)) for _ in range(2))
        other_twin = stack.enter_context(_other(bench, python))
        played = _play_to_all([other, other_twin, own, own_twin], chat)
    theirs, ours = played[0] + played[1], played[2] + played[3]
    return [
        f"{seconds(theirs) / 2:.1f}",
        f"{seconds(ours) / 2:.1f}",
        f"{seconds(ours) / seconds(theirs):.2f}",
        f"{evaluated(ours) / evaluated(theirs):.2f}",
        f"{max(_spread(*played[:2]), _spread(*played[2:])):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the other installation's interpreter")
    parser.add_argument("names", nargs="*", help="traces to run (default: all)")
    parser.add_argument("--turns", type=int, help="stop each trace early")
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    print(_HEAD)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.threads)
        for name in options.names or trace_names(BUILT_IN):
            cells = compare(bench, read_trace(name)[: options.turns], options.python)
            print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
