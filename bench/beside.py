"""Prints `tapster check --report`, and then llama-server's waits for the same chats."""

import argparse
import asyncio
import statistics
import tempfile
from pathlib import Path

from bench.peer import llama_server
from tapster.cli.main import main as tapster
from tapster.cli.report import ask, recorded_chats
from tapster.proxy.config import load_config
from tapster.proxy.serving.service import Service
from tests.support.real_shapes import real_shape
from tests.support.server import no_downloads


async def _waits(url: str, folder: Path) -> None:
    """Through Tapster as a proxy, which adds about 5 ms."""
    service = Service(load_config(None, {"backend": url, "data_dir": folder}), cache_folder=None)
    try:
        await service.models.start()
        for name, turns in recorded_chats().items():
            waits = [(await ask(service, messages, max_tokens=1))[0] for messages in turns]
            print(f"| {name} | {statistics.fmean(waits[1:]):.2f} s |", flush=True)
    finally:
        await service.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a GGUF (random weights in Gemma 4's shape)")
    model = parser.parse_args().model or str(real_shape("gemma-small"))
    with tempfile.TemporaryDirectory() as folder:
        tapster(["check", model, "--report", "--data-dir", folder, *map(str, no_downloads())])
        print("\n| chat | a turn on llama-server |\n|---|---|")
        with llama_server(Path(folder), "--model", model, "--cache-reuse", 32) as peer:
            asyncio.run(_waits(peer.url, Path(folder)))


if __name__ == "__main__":
    main()
