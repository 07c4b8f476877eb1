"""Replays recorded chats against Tapster and llama-server, and writes a table and a plot.

Tokens are counted on the one-layer model and times taken on the 135M one. Each trace's first
request is cold for both, and is left out.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench.new_tokens import new_tokens
from bench.overhead import planning_seconds, shift_seconds
from bench.peer import llama_server
from bench.plot import plot_times
from bench.replay import FirstToken, first_token, play, tokens_of
from bench.traces import BUILT_IN, CONTEXT, Turn, read_trace, trace_names
from tapster.native.loading.hardware import default_threads
from tests.support.models import one_layer_model, smol_model
from tests.support.server import ServerProcess, tapster

_PEER_SETTINGS = ((), ("--cache-reuse", 32))
_COUNTS = (
    "| trace | turns | new | llama-server | with `--cache-reuse 32` | Tapster | Tapster / new |"
)
_TIMES = "| trace | llama-server, s | Tapster, s | times faster | planning and moving |"


@dataclass(frozen=True)
class Bench:
    scratch: Path
    threads: int

    def _flags(self, model: Path) -> tuple[object, ...]:
        return ("--model", model, "--ctx-size", CONTEXT, "--threads", self.threads)

    def ours(self, model: Path, folder: Path | None = None) -> ServerProcess:
        # The peer's turn would be idle time to heal in, and healing would take the peer's cores.
        flags = (*self._flags(model), "--no-heal")
        return tapster(folder or Path(tempfile.mkdtemp(dir=self.scratch)), *flags)

    def peer(self, model: Path, setting: tuple[object, ...]) -> ServerProcess:
        return llama_server(self.scratch, *self._flags(model), *setting)

    def count(self, turns: list[Turn]) -> tuple[int, list[int], int]:
        """New tokens, then those evaluated by each peer setting and by Tapster."""
        model = one_layer_model()
        with self.ours(model) as server:
            texts = [
                (tokens_of(server, t.prompt), tokens_of(server, t.prompt + t.reply)) for t in turns
            ]
            ours = _evaluated(_replay(server, turns))
        peers = []
        for setting in _PEER_SETTINGS:
            with self.peer(model, setting) as server:
                peers.append(_evaluated(_replay(server, turns)))
        return sum(list(new_tokens(texts))[1:]), peers, ours

    def time(
        self, turns: list[Turn], setting: tuple[object, ...]
    ) -> list[tuple[FirstToken, FirstToken]]:
        """The two take turns, so that a slow minute on the machine falls on both."""
        model = smol_model()
        with self.peer(model, setting) as peer, self.ours(model) as ours:
            return [(play(peer, turn), play(ours, turn)) for turn in turns][1:]

    def restart(self, turns: list[Turn]) -> tuple[float, float]:
        """Seconds for a chat's next turn after a restart, and for the same turn cold."""
        folder = self.scratch / "restart"
        with self.ours(smol_model(), folder) as server:
            play(server, turns[0])
        with self.ours(smol_model(), folder) as server:
            warm = first_token(server, turns[1].prompt)
            return warm.seconds, first_token(server, turns[1].prompt, cache_prompt=False).seconds

    def longest_wait_for_healing(self, turns: list[Turn]) -> float:
        """Seconds in the queue, for swipes that come while a spliced chat is being healed."""
        with tapster(self.scratch / "healing", *self._flags(smol_model())) as server:
            play(server, turns[0])
            waits = []
            for tenths in range(3, 12):
                timings = first_token(server, turns[1].prompt).timings
                assert timings["cache_moved_n"]
                waits.append(timings["queue_ms"] / 1000)
                time.sleep(tenths / 10)
            return max(waits[1:])


def _replay(server: ServerProcess, turns: list[Turn]) -> list[FirstToken]:
    return [play(server, turn) for turn in turns][1:]


def _evaluated(results: list[FirstToken]) -> int:
    return sum(result.timings["prompt_n"] for result in results)


def _row(*cells: object) -> str:
    line = (
        f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else str(cell) for cell in cells)} |"
    )
    print(line, flush=True)
    return line


def _table(head: str) -> list[str]:
    print(head)
    return [head, "|---" * (head.count("|") - 1) + "|"]


def run(bench: Bench, traces: dict[str, list[Turn]], timed: list[str], out: Path) -> list[str]:
    lines, better = _table(_COUNTS), {}
    for name, turns in traces.items():
        new, peers, ours = bench.count(turns)
        # On a tie the later setting wins; it then does the same work.
        better[name] = _PEER_SETTINGS[peers[1] <= peers[0]]
        lines.append(_row(name, len(turns) - 1, new, *peers, ours, f"{ours / new:.2f}"))
    if not timed:
        return lines
    lines += ["", *_table(_TIMES)]
    shift, means = shift_seconds(smol_model(), bench.threads), {}
    for name in timed:
        peer, ours = zip(*bench.time(traces[name], better[name]), strict=True)
        theirs, mine = (sum(result.seconds for result in side) for side in (peer, ours))
        moving = sum(
            r.timings["cache_ms"] / 1000 + shift * bool(r.timings["cache_moved_n"]) for r in ours
        )
        means[name] = theirs / len(peer), mine / len(ours)
        cells = (f"{theirs:.1f}", f"{mine:.1f}", f"{theirs / mine:.1f}", f"{moving / mine:.1%}")
        lines.append(_row(name, *cells))
    plot_times(means, out / "cache.png")
    changing = read_trace("lorebook")
    warm, cold = bench.restart(changing)
    wait = bench.longest_wait_for_healing(changing)
    apart, related = (1000 * planning_seconds(related=related) for related in (False, True))
    notes = [
        f"- After a restart: {warm:.2f} s, against {cold:.1f} s cold ({cold / warm:.1f}x).",
        f"- Planning 32k tokens: {apart:.1f} ms for 20 chats, {related:.1f} ms for 20 versions.",
        f"- The longest wait for healing to give way: {1000 * wait:.0f} ms.",
        f"- One shift of the pool's keys: {1000 * shift:.0f} ms.",
    ]
    print(*notes, sep="\n")
    return [*lines, "", *notes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="traces to run (default: all)")
    parser.add_argument("--traces", type=Path, default=BUILT_IN, help="a folder of .jsonl traces")
    parser.add_argument("--quick", action="store_true", help="five turns, timed on one trace")
    parser.add_argument("--counts-only", action="store_true")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    options = parser.parse_args()
    names = options.names or trace_names(options.traces)
    traces = {n: read_trace(n, options.traces)[: 6 if options.quick else None] for n in names}
    # "long" is there for drift, and would double the time.
    timed = options.names or [name for name in names if name != "long"]
    if options.quick:
        timed = ["lorebook"] if "lorebook" in names else timed[:1]
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.threads)
        lines = run(bench, traces, [] if options.counts_only else timed, options.out)
    (options.out / "cache.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
