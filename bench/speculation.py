"""Writing speed with and without speculation, beside llama-server with the same method."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from bench.peer import llama_server
from bench.traces import chatml, read_trace
from tapster.native.loading.hardware import default_threads
from tests.support.models import smol_model
from tests.support.server import ServerProcess, tapster

_TOPICS = ("bread rises", "the sky is blue", "ships float", "leaves turn red", "iron rusts")
_CUE = "<|im_start|>assistant\n"


def _tasks(number: int) -> dict[str, dict]:
    text = " ".join(turn.reply.strip() for turn in read_trace("growing")[2 * number :][:2])
    topic = _TOPICS[number % len(_TOPICS)]
    rewrite = chatml("user", f"Repeat this text, and change only the name Maren to Mara:\n\n{text}")
    story = chatml("user", f"Tell a strange story about why {topic}.")
    return {
        "rewriting": {"prompt": rewrite + _CUE, "temperature": 0},
        "explaining": {"prompt": chatml("user", f"Explain why {topic}.") + _CUE, "temperature": 0},
        # At this temperature no draft is right.
        "no help": {"prompt": story + _CUE, "temperature": 4, "top_k": 0, "top_p": 1, "min_p": 0},
    }


def _servers(scratch: Path, size: str, threads: int) -> dict[str, ServerProcess]:
    flags = ("-m", smol_model(size), "-c", 2048, "-t", threads)
    own, draft = (*flags, "--idle-seconds", 0, "--cache-disk", 0), ("-md", smol_model())
    return {
        "plain": tapster(scratch / "plain", *own, "--speculate", "off"),
        "lookup": tapster(scratch / "lookup", *own),
        "draft": tapster(scratch / "draft", *own, *draft),
        "llama-server, lookup": llama_server(scratch, *flags, "--spec-type", "ngram-simple"),
        "llama-server, draft": llama_server(scratch, *flags, *draft, "--spec-type", "draft-simple"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(_tasks(0)))
    parser.add_argument("--size", default="1.7B")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    fields = {"n_predict": options.tokens, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        started = _servers(Path(scratch), options.size, options.threads)
        servers = {name: stack.enter_context(server) for name, server in started.items()}
        for task in options.tasks:
            speeds, same = defaultdict(list), defaultdict(int)
            for number in range(options.rounds):
                body, texts = _tasks(number)[task] | fields, {}
                for name, server in servers.items():
                    if task == "no help" and name.startswith("llama-server"):
                        continue
                    answer = server.post("/completion", **body)
                    speeds[name].append(answer["timings"]["predicted_per_second"])
                    texts[name] = answer["content"]
                    same[name] += texts[name] == texts["plain"]
            means = {name: statistics.harmonic_mean(figures) for name, figures in speeds.items()}
            for name, speed in means.items():
                print(
                    f"{task}, {name}: {speed:.1f} tokens/s, {speed / means['plain']:.2f}x plain; "
                    f"the same text in {same[name]} of {options.rounds}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
