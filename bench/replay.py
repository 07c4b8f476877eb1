"""Plays a trace to a server that speaks llama.cpp's API, turn by turn."""

import time
from dataclasses import dataclass
from typing import Any

from bench.traces import CONTEXT, Turn
from tests.support.server import ServerProcess


@dataclass(frozen=True)
class FirstToken:
    seconds: float
    timings: dict[str, Any]


def first_token(server: ServerProcess, prompt: str | list[int], **fields: Any) -> FirstToken:
    started = time.perf_counter()
    answer = server.post("/completion", prompt=prompt, n_predict=1, **fields)
    return FirstToken(time.perf_counter() - started, answer["timings"])


def tokens_of(server: ServerProcess, text: str) -> list[int]:
    return server.post("/tokenize", content=text)["tokens"][: CONTEXT - 2]


def play(server: ServerProcess, turn: Turn) -> FirstToken:
    text = turn.prompt + turn.reply
    fitting = tokens_of(server, text)
    measured = first_token(server, turn.prompt)
    # A live reply would not match the next prompt, so the recorded one is put in its place.
    server.post("/completion", prompt=text if len(fitting) < CONTEXT - 2 else fitting, n_predict=0)
    return measured
