"""Replays recorded chats against Tapster and llama-server, and writes a table and a plot.

Tokens are counted on the one-layer model and times taken on the 135M one. Each trace's first
request is cold for both, and is left out.
"""

import argparse
import tempfile
from pathlib import Path

from bench.cache_runs import LEARNED, PEER_SETTINGS, Bench, Timed, evaluated, seconds
from bench.overhead import planning_seconds, reviewing_seconds
from bench.plot import plot_times
from bench.traces import BUILT_IN, Turn, read_trace, trace_names
from tapster.native.loading.hardware import default_threads

_COUNTS = (
    "| trace | turns | new | llama-server | with `--cache-reuse 32` | Tapster | Tapster / new "
    "| idle work / prompts |"
)
_TIMES = "| trace | llama-server, s | Tapster, s | times faster |"
_PAUSED = " with a pause, s | times faster | evaluated / new, with a pause |"


def _row(*cells: object) -> str:
    line = (
        f"| {' | '.join(f'{cell:,}' if isinstance(cell, int) else str(cell) for cell in cells)} |"
    )
    print(line, flush=True)
    return line


def _table(head: str) -> list[str]:
    print(head)
    return [head, "|---" * (head.count("|") - 1) + "|"]


def _timed_cells(timed: Timed, new: list[int]) -> list[str]:
    theirs = seconds(timed.peer)
    cells = [f"{theirs:.1f}"]
    for side in filter(None, (timed.ours, timed.paused)):
        cells += [f"{seconds(side):.1f}", f"{theirs / seconds(side):.1f}"]
    if timed.paused:
        cells.append(f"{evaluated(timed.paused[LEARNED]) / sum(new[LEARNED]):.2f}")
    return cells


def run(
    bench: Bench, traces: dict[str, list[Turn]], timed: list[str], pause: float, out: Path
) -> list[str]:
    lines, better, new = _table(_COUNTS), {}, {}
    for name, turns in traces.items():
        new[name], peers, ours = bench.count(turns)
        # On a tie the later setting wins; it then does the same work.
        better[name], least = PEER_SETTINGS[peers[1] <= peers[0]], sum(new[name])
        shares = (f"{share:.2f}" for share in (ours / least, bench.idle_share(turns)))
        lines.append(_row(name, len(turns) - 1, least, *peers, ours, *shares))
    if not timed:
        return lines
    lines += ["", *_table(_TIMES + _PAUSED * bool(pause))]
    means = {}
    for name in timed:
        result = bench.time(traces[name], better[name], pause)
        sides = (result.peer, result.ours, result.paused)
        means[name] = tuple(seconds(side) / len(side) for side in sides if side)
        lines.append(_row(name, *_timed_cells(result, new[name])))
    plot_times(means, out / "cache.png")
    changing = read_trace("lorebook")
    warm, cold = bench.restart(changing)
    wait = bench.longest_wait_for_healing(changing)
    apart, related = (1000 * planning_seconds(related=related) for related in (False, True))
    notes = [
        f"- After a restart: {warm:.2f} s, against {cold:.1f} s cold ({cold / warm:.1f}x).",
        f"- Planning 32k tokens: {apart:.1f} ms for 20 chats, {related:.1f} ms for 20 versions.",
        f"- Telling what changed in 32k tokens: {1000 * reviewing_seconds():.0f} ms.",
        f"- The longest wait for healing to give way: {1000 * wait:.0f} ms.",
    ]
    if pause:
        theirs, ours = bench.whole_swipes(read_trace("growing")[-1].prompt, pause)
        notes.append(f"- Whole later swipes: {ours:.3f} s, against {theirs:.1f} s.")
    print(*notes, sep="\n")
    return [*lines, "", *notes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="traces to run (default: all)")
    parser.add_argument("--traces", type=Path, default=BUILT_IN, help="a folder of .jsonl traces")
    parser.add_argument("--quick", action="store_true", help="five turns, timed on one trace")
    parser.add_argument("--timed", nargs="*", help="those of them to time as well")
    parser.add_argument(
        "--pause",
        type=float,
        default=20,
        help="also time a Tapster with these seconds between turns",
    )
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--out", type=Path, default=Path("bench/results"))
    options = parser.parse_args()
    names = options.names or trace_names(options.traces)
    traces = {n: read_trace(n, options.traces)[: 6 if options.quick else None] for n in names}
    # "long" is there for drift, and would double the time.
    timed = [name for name in names if name != "long"] if options.timed is None else options.timed
    if options.quick:
        timed = ["lorebook"] if "lorebook" in names else timed[:1]
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), options.threads)
        lines = run(bench, traces, timed, options.pause, options.out)
    (options.out / "cache.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
