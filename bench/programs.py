"""A batch against its prompts one by one and against llama-server, and writing under a schema."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from bench.peer import llama_server
from bench.traces import read_trace
from tests.support.models import smol_model
from tests.support.server import ServerProcess, tapster

PROMPTS = 16
_RULE = (
    "Read the line below, which is from a story about a river town, and write what happens next.\n"
)
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 30}


def _seconds(server: ServerProcess, batches: list[list[str]]) -> float:
    started = time.perf_counter()
    for prompts in batches:
        answer = server.post("/v1/completions", prompt=prompts, max_tokens=32, ignore_eos=True)
        assert len(answer["choices"]) == len(prompts)
    return time.perf_counter() - started


def batches(ours: ServerProcess, peer: ServerProcess, rounds: int) -> str:
    lines = [turn.reply.strip()[:60] for turn in read_trace("long")]
    rows = []
    for number in range(rounds):

        def fresh(label: str, number: int = number) -> list[str]:
            return [f"{number}{label}. {_RULE}{n}: {lines[n + number]}" for n in range(PROMPTS)]

        rows.append((
            _seconds(ours, [fresh("a")]),
            _seconds(ours, [[prompt] for prompt in fresh("b")]),
            _seconds(peer, [fresh("a")]),
        ))  # fmt: skip
    together, apart, theirs = map(statistics.median, zip(*rows, strict=True))
    gains = [statistics.median(row[other] / row[0] for row in rows) for other in (1, 2)]
    return (
        f"batch {together:.2f} s; one by one {apart:.2f} s, {gains[0]:.2f}x; "
        f"llama-server {theirs:.2f} s, {gains[1]:.2f}x"
    )


def schema(server: ServerProcess, rounds: int) -> str:
    def speed(**fields: object) -> float:
        answer = server.post(
            "/completion", prompt="Some people, in JSON:\n", n_predict=48, ignore_eos=True, **fields
        )
        return answer["timings"]["predicted_per_second"]

    rows = [(speed(), speed(json_schema=_SCHEMA)) for _ in range(rounds)]
    free, held = map(statistics.median, zip(*rows, strict=True))
    ratio = statistics.median(b / a for a, b in rows)
    return f"free {free:.1f} tokens/s, under a schema {held:.1f}, {ratio:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slots", type=int, nargs="+", default=[4, 16])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for slots in options.slots:
            flags = ("-m", smol_model(), "-c", 4096, "-np", slots)
            with (
                tapster(Path(name), *flags, "--idle-seconds", 0) as ours,
                llama_server(Path(name), *flags) as peer,
            ):
                print(f"{slots} slots: {batches(ours, peer, options.rounds)}")
                if slots == options.slots[0]:
                    print(schema(ours, 5 * options.rounds))


if __name__ == "__main__":
    main()
