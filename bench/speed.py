"""Prompt and generation speed through HTTP, and memory, against llama-server in the same run."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from bench.peer import llama_server, program
from bench.replay import first_token
from bench.traces import read_trace
from tapster.native.loading.hardware import default_threads
from tapster.native.memory import MIB
from tests.support.models import smol_model
from tests.support.server import ServerProcess, events, tapster

PROMPT_TOKENS, REPLY_TOKENS, CACHE_MIB = 512, 32, 256
_RECORDED = Path(__file__).parents[1] / "tests/proxy/sillytavern_requests/text-llamacpp.json"
Figures = dict[str, float]


class Client:
    """Sends what SillyTavern sends. Clients of two servers draw the same run of new prompts."""

    def __init__(self, server: ServerProcess) -> None:
        self.server = server
        self._chance = random.Random(0)
        story = " ".join(turn.reply for turn in read_trace("long"))
        self._words = server.post("/tokenize", content=story)["tokens"]
        self._body = json.loads(_RECORDED.read_text())["send"][-1]["body"]

    def new_prompt(self, length: int) -> list[int]:
        return self._chance.choices(self._words, k=length)

    def stream(self, prompt: list[int]) -> tuple[float, float]:
        """Seconds to the first token, and from there to the last."""
        fixed = {"prompt": prompt, "n_predict": REPLY_TOKENS, "ignore_eos": True, "stop": []}
        started = time.perf_counter()
        with self.server.client.stream("POST", "/completion", json=self._body | fixed) as response:
            arrivals = [(time.perf_counter(), event) for event in events(response)]
        assert arrivals[-1][1]["tokens_predicted"] == REPLY_TOKENS
        return arrivals[0][0] - started, arrivals[-1][0] - arrivals[0][0]

    def alone(self) -> Figures:
        reading, writing = self.stream(self.new_prompt(PROMPT_TOKENS))
        return {"prompt": PROMPT_TOKENS / reading, "generation": (REPLY_TOKENS - 1) / writing}

    def four_at_once(self) -> Figures:
        prompts = [self.new_prompt(16) for _ in range(4)]
        started = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.stream, prompts))
        return {"generation": 4 * REPLY_TOKENS / (time.perf_counter() - started)}

    def resident_mib(self) -> float:
        process = psutil.Process(self.server.process.pid)
        return sum(p.memory_info().rss for p in (process, *process.children(True))) / MIB


def _report(label: str, peer: float, ours: float, ratio: str) -> None:
    print(f"| {label} | {peer:.0f} | {ours:.0f} | {ratio} |", flush=True)


def compare(
    label: str, clients: list[Client], measure: Callable[[Client], Figures], rounds: int
) -> None:
    """The servers take turns at going first. The ratio is the median of the rounds' own."""
    results = []
    for number in range(rounds):
        figures = {client: measure(client) for client in clients[:: -1 if number % 2 else 1]}
        results.append([figures[client] for client in clients])
    for name in results[0][0]:
        peer, ours = ([result[side][name] for result in results] for side in (0, 1))
        ratio = statistics.median(mine / theirs for mine, theirs in zip(ours, peer, strict=True))
        medians = statistics.median(peer), statistics.median(ours)
        _report(f"{name}{label}, tokens/s", *medians, f"{ratio:.2f}x")


def _compare_memory(label: str, clients: list[Client]) -> None:
    peer, ours = (client.resident_mib() for client in clients)
    _report(f"resident memory {label}, MiB", peer, ours, f"{ours - peer:+.0f}")


def _llama_bench(model: Path, threads: int) -> None:
    sizes = ["-p", PROMPT_TOKENS, "-n", REPLY_TOKENS]
    command = [program("llama-bench"), "-m", model, "-t", threads, *sizes, "-r", 3, "-o", "json"]
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    reading, writing = (test["avg_ts"] for test in json.loads(output))
    print(f"\nllama-bench, from an empty context: prompt {reading:.0f}, generation {writing:.0f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    model = options.model or smol_model()
    flags = ("-m", model, "-t", options.threads, "-c", 8192, "--cache-ram", CACHE_MIB)
    with (
        tempfile.TemporaryDirectory() as scratch,
        llama_server(Path(scratch), *flags) as peer,
        # Idle work would take the cores during the peer's turn.
        tapster(Path(scratch), *flags, "--idle-seconds", 0) as ours,
    ):
        clients = [Client(peer), Client(ours)]
        for client in clients:
            messages = [{"role": "user", "content": "Hello"}]
            client.server.post("/v1/chat/completions", messages=messages, max_tokens=4)
        print("| | llama-server | Tapster | ratio or difference |\n|---|---|---|---|")
        _compare_memory("after one chat request", clients)
        compare("", clients, Client.alone, options.rounds)
        compare(", four streams in total", clients, Client.four_at_once, options.rounds)
        for client in clients * 20:
            first_token(client.server, client.new_prompt(256))
        compare(" after 20 other chats", clients, Client.alone, options.rounds)
        _compare_memory(f"at the end, with a {CACHE_MIB} MiB cache", clients)
        swipes = []
        for client in clients:
            client.stream(prompt := client.new_prompt(100))
            swipes.append(first_token(client.server, prompt).timings["prompt_n"])
        _report("tokens evaluated for a swipe", *swipes, "")
    _llama_bench(model, options.threads)


if __name__ == "__main__":
    main()
