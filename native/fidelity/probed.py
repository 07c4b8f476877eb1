"""What the probe's outcomes say of a model, taken together."""

import statistics
from dataclasses import dataclass

from tapster.native.events import ChangeKind
from tapster.native.fidelity.cases import CASES, Case
from tapster.native.fidelity.outcome import Outcome, Verdict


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
