"""The one measure of drift: a KL divergence, as a mean over a reply's first tokens."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Logits, log_softmax

AUDITED_TOKENS = 8
# Both count above the model's own noise. Q4 weights cost a small model between the two.
HIGH_DRIFT, HARMFUL_DRIFT = 0.05, 0.1
_LIKELIEST = 32


@dataclass(frozen=True)
class Prediction:
    """The likeliest next tokens, which is enough of a distribution to compare it with another."""

    tokens: NDArray[np.intp]
    logprobs: Logits

    @classmethod
    def of(cls, logits: Logits) -> "Prediction":
        tokens = np.argpartition(logits, -_LIKELIEST)[-_LIKELIEST:].copy()
        return cls(tokens, log_softmax(logits)[tokens])

    def drift_from(self, exact_logits: Logits) -> float:
        """The KL divergence, with all other tokens counted as one."""
        exact, own = (
            np.append(probabilities, max(1e-6, 1 - probabilities.sum()))
            for logprobs in (log_softmax(exact_logits)[self.tokens], self.logprobs)
            for probabilities in [np.exp(logprobs, dtype=np.float64) + 1e-30]
        )
        return max(0.0, float((exact * np.log(exact / own)).sum()))


@dataclass
class SplicedReply:
    """What the model predicted on spliced cells, by the number of tokens that it had read."""

    # Whether `auto` chose to splice it. A caller who insists says nothing of what `auto` does.
    is_judged: bool
    predictions: dict[int, Prediction] = field(default_factory=dict)
    drifts: list[float] = field(default_factory=list)

    def note(self, length: int, logits: Logits) -> None:
        # A banned phrase takes tokens back, and with them what was predicted from them.
        self.predictions = {at: each for at, each in self.predictions.items() if at < length}
        self.predictions[length] = Prediction.of(logits)
