"""What one of the probe's cases showed."""

from typing import Literal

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
