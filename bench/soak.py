"""Eight clients mix all that Tapster does, with aborts and bad requests, while engines die.

Each chat's replies are forced to its own code word, so another word in one is a mix-up of streams.
Some turns are also run with the cache off, so that a mix-up of cells shows in the probabilities.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from bench.soak_client import GUEST, WORDS, Client
from tapster.proxy.models.files.locate import locate_model
from tests.support.models import MODELS_DIR
from tests.support.server import ServerProcess, tapster
from tests.support.tiny_adapters import write_tiny_adapter
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projector import write_tiny_projector

_FLAT_MIB = 16
_ENCODERS = {
    "--embedding-model": "sentence-transformers/all-MiniLM-L6-v2",
    "--reranker-model": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


def _flags(folder: Path) -> list[object]:
    model = write_tiny_model("llama", folder / "tiny.gguf", layers=1)
    flags = ["-m", model, "-md", model, "-c", 3072, "-t", 1, "--cache-ram", 8, "--cache-disk", 32]
    flags += ["--lora-scaled", f"{write_tiny_adapter(model, folder / 'pirate.gguf', 0)}:0"]
    flags += ["--mmproj", write_tiny_projector(folder / "projector.gguf")]
    for flag, repo in _ENCODERS.items():
        flags += [flag, locate_model(repo, MODELS_DIR).path]
    return flags


def _watch(server: ServerProcess, minutes: float, kills: int) -> list[tuple[float, float, float]]:
    """Each second's share of the run, and the MiB of the server and of its engines.

    Engines die in the first half only, so that the last ones live long enough to show a leak.
    """
    began, samples = time.monotonic(), []
    due = [0.5 * (number + 1) / kills for number in range(kills)]
    while (share := (time.monotonic() - began) / (60 * minutes)) < 1:
        with suppress(psutil.Error):
            engines = server.engines()
            own = psutil.Process(server.process.pid).memory_info().rss
            samples.append((share, own / 2**20, sum(e.memory_info().rss for e in engines) / 2**20))
            if engines and due and share >= due[0]:
                due.pop(0)
                # The oldest, so that the chat model and those beside it take turns.
                min(engines, key=psutil.Process.create_time).kill()
        time.sleep(1)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's mean seconds of rest")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        flags = _flags(Path(name))
        Path(name, "characters").mkdir()
        Path(name, f"characters/{GUEST}.toml").write_text('name = "Guest"\nlora = "pirate"\n')
        with tapster(Path(name), *flags) as server, ThreadPoolExecutor(len(WORDS)) as pool:
            stop = threading.Event()
            running = [pool.submit(Client(server, word).run, stop, options.pause) for word in WORDS]
            try:
                samples = _watch(server, options.minutes, options.kills)
            finally:
                stop.set()
            counts = sum((future.result() for future in running), Counter())
        counts["engine restarts"] = server.log.count("It is starting again")
        if "Traceback" in server.log:
            counts["FAULT: " + server.log[server.log.index("Traceback") :][:3000]] += 1
    for column, process, starts in (
        (1, "server", (0.2, 0.6, 0.9)),
        (2, "engines", (0.6, 0.75, 0.9)),
    ):
        sizes = [
            statistics.median(s[column] for s in samples if at <= s[0] < at + 0.1) for at in starts
        ]
        print(
            f"{process}, MiB: "
            + ", ".join(f"{size:.1f} from {at:.0%}" for size, at in zip(sizes, starts, strict=True))
        )
        counts[f"FAULT: the {process} grew"] += sizes[-1] - sizes[0] > _FLAT_MIB
    for label, count in sorted((+counts).items()):
        print(f"{label}: {count}")
    sys.exit(any(label.startswith("FAULT") for label in +counts))


if __name__ == "__main__":
    main()
