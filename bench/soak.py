"""Eight clients mix every API, swipes, aborts, disconnects and bad requests while engines die.

Each chat's replies are forced to its own code word, so another word in one is a mix-up of streams.
Some turns are also run with the cache off, so that a mix-up of cells shows in the probabilities.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.apis import APIS, call, text_of
from tests.support.server import ServerProcess, events, tapster
from tests.support.site import OpenChat
from tests.support.tiny_models import write_tiny_model

WORDS = ("amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron")
_HANG_SECONDS = 120
# With one layer a splice equals a cold run, up to rounding.
_LOGPROB_NOISE = 0.02
_BAD = ({"top_p": "high"}, {"grammar": "root ::= ("}, {"logit_bias": [[10**9, 1]]}, {"n": 0})
_FLAT_MIB = 16


class Client:
    def __init__(self, server: ServerProcess, word: str) -> None:
        self._server, self._word, self._chance = server, word, random.Random(word)
        self._http = httpx.Client(base_url=server.url, timeout=_HANG_SECONDS, trust_env=False)
        self._lines: list[str] = []
        self._page = OpenChat.start(server, "pell-hartwick")
        self.counts: Counter[str] = Counter()

    def run(self, stop: threading.Event, pause: float) -> Counter[str]:
        acts = (
            self.send,
            self.swipe,
            self.abort,
            self.hang_up,
            self.bad,
            self.compare,
            self.batch,
            self.page,
        )
        while not stop.wait(self._chance.expovariate(1 / pause)):
            act = self._chance.choices(acts, (8, 3, 1, 1, 1, 1, 1, 1))[0]
            self.counts[act.__name__] += 1
            try:
                act()
            except httpx.TimeoutException:
                self.counts["FAULT: hung"] += 1
            except (AssertionError, httpx.HTTPError) as error:
                is_told = "The engine stopped" in str(error)
                self.counts[
                    "told of a kill" if is_told else f"FAULT: {act.__name__}: {str(error)[:200]}"
                ] += 1
        return self.counts

    def _prompt(self) -> str:
        lore = f"Lore {self._chance.randrange(3)}: " + "the river is high. " * 4
        return f"The word is {self._word}. {lore}\n" + "\n".join(self._lines[-12:])

    def _call(self, api: str, **fields: object) -> tuple[str, dict]:
        forced = {"regex": f"({self._word} ){{3}}", "temperature": 1, "genkey": self._word}
        return call(api, self._prompt(), **forced | fields)

    def _post(self, path: str, body: dict) -> dict:
        answer = self._http.post(path, json=body)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def _stream(self, api: str, path: str, body: dict, midway: str = "") -> str:
        text = ""
        with self._http.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            for number, event in enumerate(events(response)):
                assert "error" not in event and "detail" not in event, event
                text += text_of(api, event)
                if number == 2 and midway == "hang up":
                    break
                if number == 2 and midway == "abort":
                    self._post("/api/extra/abort", {"genkey": self._word})
        return text

    def send(self) -> None:
        self._lines = [*self._lines[-20:], f"{self._word} {self._chance.getrandbits(200)}"]
        self.swipe()

    def swipe(self) -> None:
        api, stream = self._chance.choice(APIS), self._chance.random() < 0.6
        path, body = self._call(api, stream=stream)
        text = self._stream(api, path, body) if stream else text_of(api, self._post(path, body))
        assert text == f"{self._word} " * 3, f"{self._word} got {text!r}"

    def _interrupt(self, how: str) -> None:
        api, whole = self._chance.choice(APIS), f"{self._word} " * 80
        text = self._stream(api, *self._call(api, stream=True, regex=whole), how)
        assert whole.startswith(text), f"{self._word} got {text!r}"

    def abort(self) -> None:
        self._interrupt("abort")

    def hang_up(self) -> None:
        self._interrupt("hang up")

    def bad(self) -> None:
        path, body = call(self._chance.choice(APIS), "Hi", **self._chance.choice(_BAD))
        raw = json.dumps(body)[: self._chance.choice([None, 9])]
        answer = self._http.post(path, content=raw)
        assert answer.status_code == 400, answer.text

    def compare(self) -> None:
        body = {"prompt": self._prompt(), "n_predict": 1, "n_probs": 1, "ignore_eos": True}
        cached, cold = (
            self._post("/completion", body | {"cache_mode": mode})["completion_probabilities"][0][
                "top_logprobs"
            ][0]["logprob"]
            for mode in ("splice", "off")
        )
        assert abs(cached - cold) < _LOGPROB_NOISE, f"cached {cached}, cold {cold}"

    def batch(self) -> None:
        path, body = self._call("text", n=2)
        choices = self._post(path, body | {"prompt": [body["prompt"] + end for end in "ab"]})[
            "choices"
        ]
        assert [choice["text"] for choice in choices] == [f"{self._word} " * 3] * 4, choices

    def page(self) -> None:
        with self._page.socket() as socket:
            self._page.do("send", text=self._word)
            self._page.do("stop")
            socket.recv(_HANG_SECONDS)
        others = set(WORDS) - {self._word}
        assert others.isdisjoint(row["mes"] for row in self._page.rows), "mixed page"
        if self._chance.random() < 0.2:
            self._page.do("delete")
            self._page = OpenChat.start(self._server, "pell-hartwick")


def _watch(server: ServerProcess, minutes: float, kills: int) -> list[tuple[float, float, float]]:
    """Each second's share of the run, and the MiB of the server and of its engine.

    Engines die in the first half only, so that the last one lives long enough to show a leak.
    """
    began, samples = time.monotonic(), []
    due = [0.5 * (number + 1) / kills for number in range(kills)]
    while (share := (time.monotonic() - began) / (60 * minutes)) < 1:
        with suppress(psutil.Error, IndexError):
            processes = (psutil.Process(server.process.pid), server.engines()[0])
            samples.append((share, *(p.memory_info().rss / 2**20 for p in processes)))
            if due and share >= due[0]:
                due.pop(0)
                processes[1].kill()
        time.sleep(1)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--pause", type=float, default=0.5, help="a client's mean seconds of rest")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = write_tiny_model("llama", Path(name, "tiny.gguf"), layers=1)
        flags = ("-m", model, "-c", 3072, "-t", 1, "--cache-ram", 8, "--cache-disk", 32)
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
        (2, "engine", (0.6, 0.75, 0.9)),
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
