"""What each of the probe's cases showed, and what they say of a model."""

import statistics
from dataclasses import dataclass
from typing import Literal

from tapster.native.events import ChangeKind
from tapster.native.fidelity.cases import CASES, Case
from tapster.native.fidelity.drift import HARMFUL_DRIFT
from tapster.native.frozen import Frozen

# A case is void if even the cold answer was wrong, and a tie if the model could hardly choose.
Verdict = Literal["passed", "failed", "tie", "void", "not spliced"]


class Outcome(Frozen):
    case: str
    right: str
    cold: str
    spliced: str
    moved_tokens: int
    # Of each token of the spliced answer.
    drifts: tuple[float, ...]
    # The drift between two exact runs, if it was measured.
    noise: float | None
    cold_seconds: float
    spliced_seconds: float

    def verdict(self, noise: float) -> Verdict:
        if not self.moved_tokens:
            return "not spliced"
        if self.right not in self.cold.lower():
            return "void"
        if self.right in self.spliced.lower():
            return "passed"
        return "failed" if max(self.drifts) - noise > HARMFUL_DRIFT else "tie"


@dataclass(frozen=True)
class Probed:
    # In the order of the cases, as far as they have been run.
    outcomes: tuple[Outcome, ...] = ()

    @property
    def next_case(self) -> Case | None:
        return next(iter(CASES[len(self.outcomes) :]), None)

    @property
    def noise(self) -> float:
        noises = [outcome.noise for outcome in self.outcomes if outcome.noise is not None]
        return statistics.fmean(noises or [0])

    @property
    def verdicts(self) -> list[Verdict]:
        return [outcome.verdict(self.noise) for outcome in self.outcomes]

    @property
    def failed_kinds(self) -> frozenset[ChangeKind]:
        cases = zip(CASES, self.verdicts, strict=False)
        return frozenset(kind for case, said in cases if said == "failed" for kind in case.kinds)

    @property
    def drift(self) -> float | None:
        """Above the noise, in the kinds of change that are still spliced."""
        drifts = [
            statistics.fmean(outcome.drifts)
            for outcome, verdict in zip(self.outcomes, self.verdicts, strict=True)
            if verdict not in ("failed", "not spliced")
        ]
        return max(0, statistics.fmean(drifts) - self.noise) if drifts else None
