"""Chats of random bytes for the tiny models, and what a cold engine makes of them."""

import random

import numpy as np

from tapster.native.meters import Price
from tests.support.rig import Reply, Rig
from tests.support.tiny_models import IM_END, IM_START

# Ten times the noise between two batch sizes, and a tenth of what one wrong token causes.
NOISE = 4e-3
# With these, a tiny model's copies compare with its steps as those of Gemma 4 31B do on a GPU.
GPU_PRICES = {"step": Price(unit=5e-4)} | dict.fromkeys(
    ("save", "restore", "turn"), Price(unit=1e-7)
)


def words(seed: object, count: int) -> list[int]:
    return random.Random(repr(seed)).choices(range(32, 127), k=count)


def line(seed: object, count: int) -> list[int]:
    return [*words(seed, count - 1), ord("\n")]


def turn(seed: object, count: int = 100) -> list[int]:
    return [IM_START, *words(seed, count - 2), IM_END]


def chat(name: str, turns: int, first: int = 0) -> list[int]:
    return [token for number in range(first, first + turns) for token in turn((name, number))]


def with_lore(number: int) -> list[int]:
    """Each number has another entry of lore under the card."""
    return line("card", 100) + line(("lore", number), 60 + 37 * number) + chat("a", 12)


def distance_from_cold(reply: Reply, cold: Rig) -> float:
    """The largest difference in any log-probability, at any of the reply's tokens."""
    again = cold.complete(reply.job.prompt.tokens, forced=reply.tokens, cache_mode="off")
    assert again.usage.cached_tokens == 0
    return float(np.abs(again.logprobs - reply.logprobs).max())
