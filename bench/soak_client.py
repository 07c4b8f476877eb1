"""One of the soak's clients. Its replies are forced to its own code word."""

import json
import random
import threading
import time
from collections import Counter

import httpx2
import numpy as np

from tests.support.apis import APIS, call, text_of
from tests.support.chats import NOISE
from tests.support.frontend import Frontend, sentence
from tests.support.server import ServerProcess, events
from tests.support.site import OpenChat, submit
from tests.support.tiny_projector import image_part, noise

WORDS = ("amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron")
# A second character, for the page's groups.
GUEST = "guest"
_HANG_SECONDS = 120
_BAD = ({"top_p": "high"}, {"grammar": "root ::= ("}, {"lora": "nobody"}, {"n": 0})
_ADAPTERS = ("none", "pirate", {"pirate": 0.5})
# Of each round of this many seconds, the first few are left to one client, who reads between turns.
_ROUND_SECONDS, _LULL_SECONDS = 20, 6


def _reader_of_the_lull() -> str | None:
    number, seconds = divmod(time.monotonic(), _ROUND_SECONDS)
    return WORDS[int(number) % len(WORDS)] if seconds < _LULL_SECONDS else None


class Client:
    def __init__(self, server: ServerProcess, word: str) -> None:
        self._server, self._word, self._chance = server, word, random.Random(word)
        self._http = httpx2.Client(base_url=server.url, timeout=_HANG_SECONDS, trust_env=False)
        self._lines: list[str] = []
        self._page = OpenChat.start(server, "pell-hartwick")
        self._frontend = Frontend(note=f"The word is {word}.")
        self._vector: list[float] | None = None
        self.counts: Counter[str] = Counter()

    def run(self, stop: threading.Event, pause: float) -> Counter[str]:
        acts = {self.send: 8, self.swipe: 3} | dict.fromkeys(
            (
                self.abort,
                self.hang_up,
                self.bad,
                self.compare,
                self.batch,
                self.page,
                self.pictures,
                self.reason,
                self.other_dialects,
                self.embed,
            ),
            1,
        )
        while not stop.wait(self._chance.expovariate(1 / pause)):
            act = self._chance.choices(list(acts), list(acts.values()))[0]
            if (reader := _reader_of_the_lull()) is not None:
                if reader != self._word:
                    continue
                act = self.role_play
            self.counts[act.__name__] += 1
            try:
                act()
            except httpx2.TimeoutException:
                self.counts["FAULT: hung"] += 1
            except (AssertionError, httpx2.HTTPError) as error:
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
        forced["lora"] = self._chance.choice(_ADAPTERS)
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

    def _assert_equals_cold(self, path: str, body: dict, mode: str = "splice") -> None:
        answers = [self._post(path, body | {"cache_mode": each}) for each in (mode, "off")]
        _assert_alike(*answers)

    def compare(self) -> None:
        body = {"prompt": self._prompt(), "n_predict": 1, "n_probs": 1, "ignore_eos": True}
        self._assert_equals_cold("/completion", body | {"lora": self._chance.choice(_ADAPTERS)})

    def pictures(self) -> None:
        """Two of one size, from a set that all clients share."""
        parts = [image_part(noise(seed)) for seed in self._chance.sample(range(6), 2)]
        content = [{"type": "text", "text": self._prompt()[:300]}, *parts]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        body |= {"logprobs": True, "top_logprobs": 1, "ignore_eos": True}
        self._assert_equals_cold("/v1/chat/completions", body)

    def role_play(self) -> None:
        """A turn with a note, which has been guessed, and a swipe, which has been written ahead."""
        frontend, typed = self._frontend, sentence(self._chance.random())
        del frontend.history[:-10]
        reply = f"{self._word} " * 3 + f"{self._chance.getrandbits(60)}"
        body = {"prompt": frontend.send(typed), "regex": reply, "n_probs": 1, "temperature": 1}
        answers = [self._post("/completion", body)]
        cold = self._post("/completion", body | {"cache_mode": "off"})
        for _ in range(self._chance.randrange(3)):
            time.sleep(0.5)
            answers.append(self._post("/completion", body))
        frontend.keep(reply)
        for answer in answers:
            assert answer["content"] == reply, f"{self._word} got {answer['content']!r}"
            _assert_alike(answer, cold)
            self.counts["swipes that were ready"] += not answer["timings"]["prompt_n"]
        self.counts["turns that were guessed"] += (
            answers[0]["timings"]["prompt_n"] < len(typed) + 20
        )
        time.sleep(0.5)

    def reason(self) -> None:
        words = f"{self._word} " * 3
        body = {"messages": [{"role": "user", "content": self._prompt()}], "temperature": 1}
        body |= {"grammar": f'root ::= "<think>{words.upper()}</think>{words}"'}
        message = self._post("/v1/chat/completions", body)["choices"][0]["message"]
        parts = message["reasoning_content"].strip(), message["content"].strip()
        assert parts == (words.upper().strip(), words.strip()), message

    def other_dialects(self) -> None:
        words, prompt = f"{self._word} " * 3, self._prompt()
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 99, "regex": words}
        anthropic = self._post("/v1/messages", body)["content"][0]["text"]
        responses = self._post("/v1/responses", {"input": prompt, "regex": words})["output"][0]
        assert anthropic == responses["content"][0]["text"] == words, (anthropic, responses)

    def embed(self) -> None:
        texts = [self._word, self._prompt()[:200]]
        vector = self._post("/v1/embeddings", {"input": texts})["data"][0]["embedding"]
        self._vector = self._vector or vector
        assert np.dot(vector, self._vector) > 0.999, "another text's vector"
        ranked = self._post("/v1/rerank", {"query": self._word, "documents": WORDS})["results"]
        assert WORDS[ranked[0]["index"]] == self._word, ranked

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
            following = self._chance.choice([self._branch, self._group, self._story])()
            self._page.do("delete")
            self._page = following

    def _start(self, path: str, **fields: object) -> OpenChat:
        answer = submit(self._server, path, **fields)
        assert answer.status_code == 204, answer.text
        return OpenChat(self._server, answer.headers["hx-redirect"])

    def _branch(self) -> OpenChat:
        found = self._http.get("/ui/search", params={"q": self._word}).text
        assert self._page.url in found, "the search missed a chat"
        return self._start(f"{self._page.url}/messages/{self._page.last_id}/branch")

    def _group(self) -> OpenChat:
        return self._start("/ui/new-group", members=["pell-hartwick", GUEST])

    def _story(self) -> OpenChat:
        return self._start("/ui/new-story")


def _best_logprob(answer: dict) -> float:
    listed = answer.get("completion_probabilities") or answer["choices"][0]["logprobs"]["content"]
    return listed[0]["top_logprobs"][0]["logprob"]


def _assert_alike(cached: dict, cold: dict) -> None:
    """With one layer a splice equals a cold run, up to rounding."""
    distance = abs(_best_logprob(cached) - _best_logprob(cold))
    assert distance < NOISE, f"{distance:.4f} from cold"
