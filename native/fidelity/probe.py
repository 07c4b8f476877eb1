"""Runs one case: a splice, a cold run, and the same cold run in other batches."""

import statistics
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from tapster.native.arrays import Logits
from tapster.native.fidelity.cases import CASES, Case, Turns
from tapster.native.fidelity.drift import AUDITED_TOKENS, Prediction
from tapster.native.fidelity.probed import Outcome

# `exact` uses only cells that a cold run would give, and `uneven` is cold in other batches.
Way = Literal["spliced", "exact", "cold", "uneven"]
# Each measure of the noise costs one more cold run.
_NOISE_CASES = CASES[:3]


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    text: str
    # Those ahead of each token.
    logits: list[Logits]
    moved_tokens: int
    # Until the first token.
    seconds: float


class Runner(Protocol):
    def count(self, text: str) -> int: ...

    def answer(
        self, prompt: str, way: Way, length: int, forced: Sequence[int] = ()
    ) -> Generator[None, None, Answer]:
        """The likeliest tokens, unless they are `forced`. It yields between steps."""


def run_case(case: Case, turns: Turns, runner: Runner) -> Generator[None, None, Outcome]:
    before, after = case.prompts(turns, runner.count)
    yield from runner.answer(before, "cold", 1)
    spliced = yield from runner.answer(after, "spliced", AUDITED_TOKENS)
    exact = cold = yield from runner.answer(after, "cold", AUDITED_TOKENS)
    if cold.tokens != spliced.tokens:
        exact = yield from runner.answer(after, "exact", AUDITED_TOKENS, spliced.tokens)
    noise = None
    if case in _NOISE_CASES:
        uneven = yield from runner.answer(after, "uneven", AUDITED_TOKENS, cold.tokens)
        noise = statistics.fmean(_drifts(uneven, cold))
    return Outcome(
        case=case.name,
        right=case.right,
        cold=cold.text,
        spliced=spliced.text,
        moved_tokens=spliced.moved_tokens,
        drifts=_drifts(spliced, exact),
        noise=noise,
        cold_seconds=cold.seconds,
        spliced_seconds=spliced.seconds,
    )


def _drifts(answer: Answer, exact: Answer) -> tuple[float, ...]:
    pairs = zip(answer.logits, exact.logits, strict=True)
    return tuple(Prediction.of(own).drift_from(other) for own, other in pairs)
