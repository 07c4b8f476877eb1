"""Embeds 1,000 chat messages with Tapster and with llama-server, from the same file."""

import argparse
import statistics
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from bench.peer import llama_server
from bench.traces import read_trace
from tapster.native.loading.hardware import default_threads
from tapster.proxy.models.files.locate import locate_model
from tests.support.models import MODELS_DIR, one_layer_model
from tests.support.server import ServerProcess, tapster

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MESSAGES = 1000
# SillyTavern's Vector Storage sends five at a time.
_BATCHES = (1, 5, _MESSAGES)


def _embed(server: ServerProcess, texts: list[str], batch: int) -> tuple[float, np.ndarray]:
    started, rows = time.perf_counter(), []
    for first in range(0, len(texts), batch):
        rows += server.post("/v1/embeddings", input=texts[first : first + batch])["data"]
    return time.perf_counter() - started, np.array([row["embedding"] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    replies = cycle(turn.reply.strip() for turn in read_trace("long"))
    texts = [f"{number}: {text}" for number, text in enumerate(islice(replies, _MESSAGES))]
    model, threads = locate_model(_MODEL, MODELS_DIR).path, ("-t", options.threads)
    flags = ("-m", one_layer_model(), "--embedding-model", model, "--idle-seconds", 0)
    with (
        tempfile.TemporaryDirectory() as name,
        llama_server(Path(name), "-m", model, "--embeddings", *threads) as peer,
        tapster(Path(name), *flags, *threads) as ours,
    ):
        print("| messages a request | llama-server, s | Tapster, s | times faster | least cosine |")
        for batch in _BATCHES:
            rounds = [
                [_embed(server, texts, batch) for server in (peer, ours)]
                for _ in range(options.rounds)
            ]
            theirs, own = ([each[side][0] for each in rounds] for side in (0, 1))
            ratio = statistics.median(one / other for one, other in zip(theirs, own, strict=True))
            cosine = (rounds[0][0][1] * rounds[0][1][1]).sum(axis=1).min()
            times = " | ".join(f"{statistics.median(side):.1f}" for side in (theirs, own))
            print(f"| {batch} | {times} | {ratio:.2f} | {cosine:.4f} |", flush=True)


if __name__ == "__main__":
    main()
