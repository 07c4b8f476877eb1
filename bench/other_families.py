"""The cache on the families that splice by editing saved state. All weights are random."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from bench.new_tokens import new_tokens
from bench.peer import llama_server
from bench.replay import play, tokens_of
from bench.shaped_models import gemma4_shaped, qwen35_shaped
from bench.traces import CONTEXT, read_trace
from tapster.native.cache.blocks import Extent, RamBlock
from tapster.native.cache.entry import Entry
from tapster.native.cache.planning.plan import SpliceRules
from tapster.native.loading.hardware import default_threads
from tapster.native.memory import MIB
from tests.support.models import one_layer_model
from tests.support.rig import Rig
from tests.support.server import tapster

_SHARED = ("-c", CONTEXT, "-t", default_threads())
_OURS = (*_SHARED, "--idle-seconds", 0, "--cache-mode", "splice", "--cache-disk", 0)
# With all cells kept, llama-server can move a windowed model's cells too.
_PEER_AT_ITS_BEST = ("--swa-full", "--cache-reuse", 32)
_MOVED = 16_000


def counts(scratch: Path) -> None:
    families = {
        "sliding window": (gemma4_shaped(6, 128),),
        "hybrid, M-RoPE": (qwen35_shaped(4, 128),),
        "YaRN": (one_layer_model(), "--rope-scaling", "yarn", "--rope-scale", 4),
        "q4_0 keys": (one_layer_model(), "-ctk", "q4_0"),
    }
    print("| evaluated / new | lorebook | group | overflow |\n|---|---|---|---|")
    for family, flags in families.items():
        ratios = []
        for turns in map(read_trace, ("lorebook", "group", "overflow")):
            with tapster(scratch, *flags, *_OURS) as server:
                texts = [
                    (tokens_of(server, t.prompt), tokens_of(server, t.prompt + t.reply))
                    for t in turns
                ]
                _, *evaluated = (play(server, turn).timings["prompt_n"] for turn in turns)
            ratios.append(f"{sum(evaluated) / sum(list(new_tokens(texts))[1:]):.2f}")
        print(f"| {family} | {' | '.join(ratios)} |", flush=True)


def times(scratch: Path, turns: int | None) -> None:
    print(
        "| model | trace | turns | llama-server, s | Tapster, s | times faster |\n"
        + "|---" * 6
        + "|"
    )
    for shape, model in (("Gemma 4", gemma4_shaped()), ("Qwen 3.5", qwen35_shaped())):
        for name in ("lorebook", "group"):
            with (
                llama_server(scratch, "-m", model, *_SHARED, *_PEER_AT_ITS_BEST) as peer,
                tapster(scratch, model, *_OURS) as ours,
            ):
                _, *pairs = (
                    (play(peer, turn), play(ours, turn)) for turn in read_trace(name)[:turns]
                )
            theirs, mine = (sum(pair[side].seconds for pair in pairs) for side in (0, 1))
            print(
                f"| {shape} | {name} | {len(pairs)} | {theirs:.1f} | {mine:.1f} "
                f"| {theirs / mine:.1f} |",
                flush=True,
            )


def moving() -> None:
    """Reading that many tokens would take minutes, so copies of one block stand for them."""
    model = qwen35_shaped(64, 64, has_27b_cache=True)
    with Rig(model, {"ram_mib": 4096}, ctx_size=_MOVED + 1024, parallel=1) as rig:
        cache, size = rig.cache, rig.cache.pool.block_cells
        rig.complete(range(100, 100 + size))
        sample = rig.set_aside()
        cache.forget("")
        tokens = np.random.default_rng(0).integers(100, 40_000, _MOVED, dtype=np.int32)
        blocks = [
            RamBlock(sample.extents[0].block.load().data.copy()) for _ in range(0, _MOVED, size)
        ]
        extents = [
            Extent(n * size, min(_MOVED, (n + 1) * size), 0, block)
            for n, block in enumerate(blocks)
        ]
        cache.store.entries.append(
            Entry("", tokens, _MOVED, (), None, extents, {_MOVED: sample.checkpoints[size]})
        )
        prompt, seconds = np.concatenate([[7], tokens, np.full(40, 7)]).astype(np.int32), []
        for is_traced in (False, False, False, False, True):
            lease = cache.open(prompt, "", cache.capacity, reuse=True, rules=SpliceRules())
            rig.context.decode([seam := lease.next_slice(512, last_apart=False)])
            if is_traced:
                tracemalloc.start()
            started = time.perf_counter()
            cache.advance(lease, len(seam.tokens))
            seconds.append(time.perf_counter() - started)
            moved = lease.moved_tokens
            cache.close(lease, keep=False)
        saved, extra = cache.store.ram_used / MIB, tracemalloc.get_traced_memory()[1] / MIB
    print(
        f"Moving {moved:,} tokens, saved as {saved:.0f} MiB: "
        f"{np.median(seconds[:-1]):.2f} s, and {extra:.0f} MiB more."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["counts", "times", "moving"])
    parser.add_argument("--turns", type=int, help="stop each timed trace early")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.only in (None, "counts"):
            counts(Path(folder))
        if options.only in (None, "times"):
            times(Path(folder), options.turns)
        if options.only in (None, "moving"):
            moving()


if __name__ == "__main__":
    main()
