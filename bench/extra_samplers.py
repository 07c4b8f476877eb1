"""Generation speed with the samplers that llama.cpp lacks, and 500 banned phrases, against none."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from bench.traces import chatml, read_trace
from tests.support.models import smol_model
from tests.support.server import tapster

_PLAIN = {"temperature": 1, "top_k": 0, "top_p": 0.95, "min_p": 0.01, "rep_pen": 1.1}
_EXTRA = {"top_a": 0.1, "tfs": 0.95, "smoothing_factor": 0.3, "rep_pen_slope": 0.7}
_PROMPT = chatml("user", "Tell me a long story about a river barge.") + "<|im_start|>assistant\n"


def _phrases(count: int) -> list[str]:
    """Runs of three words of story, so that replies often begin one."""
    words = " ".join(turn.reply for turn in read_trace("long")).lower().split()
    runs = sorted({" ".join(words[start : start + 3]) for start in range(len(words) - 3)})
    return random.Random(0).sample(runs, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    everything = {**_EXTRA, "banned_strings": _phrases(500), "custom_token_bans": "100,200,300"}
    with (
        tempfile.TemporaryDirectory() as scratch,
        tapster(Path(scratch), "--model", smol_model("360M")) as server,
    ):

        def speed(seed: int, fields: dict) -> float:
            fixed = {"prompt": _PROMPT, "max_length": 96, "ban_eos_token": True, "seed": seed + 1}
            answer = server.post("/api/v1/generate", **fixed, **_PLAIN, **fields)
            return answer["timings"]["predicted_per_second"]

        pairs = [(speed(seed, {}), speed(seed, everything)) for seed in range(rounds)]
    plain, extra = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratio = statistics.median(with_them / without for without, with_them in pairs)
    print(f"{plain:.1f} tokens/s without them, {extra:.1f} with them: {ratio:.2f}x")


if __name__ == "__main__":
    main()
