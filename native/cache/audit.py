"""Keeps a model's record: how far its spliced replies were from the exact ones."""

import logging
import statistics
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tapster.native.arrays import Logits, log_softmax
from tapster.native.replacing import move_into_place

log = logging.getLogger(__name__)

AUDITED_TOKENS = 8
# As a mean KL divergence. A small model's Q4 weights cost about half of this.
HIGH_DRIFT = 0.1
# Where splicing stops, even with wide seams.
HARMFUL_DRIFT = 0.2
_LIKELIEST = 32
_RECENT, _FEWEST = 8, 4
UNCHECKED = "this kind of model has not passed its self-check yet"
STOPPED = "this model's spliced replies drifted too far from exact ones"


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

    predictions: dict[int, Prediction] = field(default_factory=dict)
    drifts: list[float] = field(default_factory=list)


class _Record(BaseModel):
    is_checked: bool = False
    stage: Literal["usual", "wide", "stopped"] = "usual"
    # Since the stage was reached.
    drifts: list[float] = []
    audits: int = 0
    latest_mean: float | None = None


class Audit:
    def __init__(self, file: Path | None, *, needs_check: bool) -> None:
        self._file, self._needs_check, self._record = file, needs_check, _Record()
        if file:
            with suppress(OSError, ValueError):
                self._record = _Record.model_validate_json(file.read_bytes())

    @property
    def awaits_check(self) -> bool:
        return self._needs_check and not self._record.is_checked

    @property
    def ban(self) -> str | None:
        """Why the mode `auto` does not splice, if it does not."""
        if self._record.stage == "stopped":
            return STOPPED
        return UNCHECKED if self.awaits_check else None

    @property
    def wants_wide_seams(self) -> bool:
        return self._record.stage == "wide"

    @property
    def drift(self) -> float | None:
        return self._record.latest_mean

    @property
    def summary(self) -> str:
        record = self._record
        stage = {"wide": "; seams are wide", "stopped": "; auto has stopped splicing"}.get(
            record.stage, ""
        )
        if record.latest_mean is None:
            return "awaits its self-check" if self.awaits_check else "not measured yet"
        return f"{record.latest_mean:.3f} of late, after {record.audits} audits{stage}"

    def record(self, drift: float) -> None:
        record = self._record
        record.drifts = [*record.drifts, drift][-_RECENT:]
        record.audits, record.latest_mean = record.audits + 1, statistics.fmean(record.drifts)
        log.info("A spliced reply was %.3f from the exact one, as a KL divergence.", drift)
        if len(record.drifts) >= _FEWEST:
            self._judge(record.latest_mean, stops=record.stage == "wide")
        self._save()

    def record_check(self, drift: float) -> None:
        self._record.is_checked, self._record.latest_mean = True, drift
        log.info("In its self-check, this model's spliced replies drifted by %.3f.", drift)
        self._judge(drift, stops=True)
        self._save()

    def _judge(self, drift: float, *, stops: bool) -> None:
        record = self._record
        if stops and drift > HARMFUL_DRIFT and record.stage != "stopped":
            record.stage, record.drifts = "stopped", []
            log.warning(
                "Spliced replies drift by %.2f on this model, so the mode auto now reuses only "
                "what is exact. The mode splice overrules that, and --clear-cache starts anew.",
                drift,
            )
        elif drift > HIGH_DRIFT and record.stage == "usual":
            record.stage, record.drifts = "wide", []
            log.warning(
                "Spliced replies drift by %.2f on this model, so seams are now wider.", drift
            )

    def _save(self) -> None:
        if self._file:
            # A record that cannot be kept is made again.
            with suppress(OSError):
                partial = self._file.with_suffix(".partial")
                partial.write_text(self._record.model_dump_json(), "utf-8")
                move_into_place(partial, self._file)
