"""Asks SmolVLM about drawn shapes, on Tapster and on llama-server, and fails if they differ."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from bench.peer import llama_server
from tapster.native.loading.hardware import default_threads
from tapster.proxy.models.files.conversions import projector_of
from tests.support.server import ServerProcess, tapster
from tests.support.smolvlm import SHAPES, quick_projector, showing, smolvlm


def _ask(server: ServerProcess, colour: str, shape: str) -> tuple[str, int]:
    started, message = time.perf_counter(), showing(colour, shape, "Describe the picture.")
    answer = server.post("/v1/chat/completions", messages=[message], temperature=0, max_tokens=16)
    text, tokens = answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]
    print(f"{time.perf_counter() - started:.1f} s, {tokens} tokens: {text!r}", flush=True)
    return text, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one tile a picture, not sixteen")
    parser.add_argument("--pictures", type=int, default=len(SHAPES))
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    projector = quick_projector() if options.quick else projector_of(smolvlm())
    flags = ("-m", smolvlm(), "--mmproj", projector, "-c", 2048, "-t", options.threads)
    with (
        tempfile.TemporaryDirectory() as name,
        llama_server(Path(name), *flags) as peer,
        tapster(Path(name), *flags, "--idle-seconds", 0) as ours,
    ):
        print("llama-server answers first.")
        same = [_ask(peer, *shape) == _ask(ours, *shape) for shape in SHAPES[: options.pictures]]
    print(f"The same answer and prompt length for {sum(same)} of {len(same)} pictures.")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
