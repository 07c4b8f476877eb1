"""Keeps a model's record, of the probe and of its spliced replies, and says how it may splice."""

import logging
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tapster.native.fidelity.drift import HARMFUL_DRIFT, HIGH_DRIFT
from tapster.native.fidelity.probed import Outcome, Probed
from tapster.native.replacing import move_into_place

log = logging.getLogger(__name__)

UNCHECKED = "this kind of model has not passed its self-check yet"
STOPPED = "this model's replies from moved text drifted too far from a full read"
# How many audits it takes to judge at all, how many are judged, and how many narrow the seams.
_FEWEST, _RECENT, _CONVINCING = 4, 8, 16
# After so many exact replies a stopped model is probed again, and after twice as many next time.
_FIRST_REST = 32

Stage = Literal["usual", "wide", "stopped"]
_NEWS: dict[Stage, str] = {
    "usual": "Tapster moves text as usual again",
    "wide": "Tapster now reads more of the text around each change",
    "stopped": "Tapster no longer moves text",
}


def _in_words(drift: float) -> str:
    near = "far from" if drift > HARMFUL_DRIFT else "unlike" if drift > HIGH_DRIFT else "close to"
    return f"{near} a full read (a drift of {max(0, drift):.3f}, where up to {HIGH_DRIFT} is good)"


class _Record(BaseModel):
    outcomes: tuple[Outcome, ...] = ()
    stage: Stage = "usual"
    # Of the mode `auto`, since the stage was reached.
    drifts: list[float] = []
    stops: int = 0
    # The replies that are left until it is probed again. None if the probe itself stopped it.
    rest: int | None = None
    # Of every mode, to be shown.
    latest: list[float] = []
    audits: int = 0


class Audit:
    def __init__(self, file: Path | None, *, needs_check: bool) -> None:
        """With `needs_check`, nothing is spliced until the probe has run."""
        self._file, self._needs_check, self._record = file, needs_check, _Record()
        if file:
            with suppress(OSError, ValueError):
                self._record = _Record.model_validate_json(file.read_bytes())

    @property
    def probed(self) -> Probed:
        return Probed(self._record.outcomes)

    @property
    def ban(self) -> str | None:
        """Why the mode `auto` does not splice, if it does not."""
        if self._record.stage == "stopped":
            return STOPPED
        return UNCHECKED if self._needs_check and self.probed.next_case else None

    @property
    def wants_wide_seams(self) -> bool:
        return self._record.stage == "wide"

    @property
    def drift(self) -> float | None:
        return statistics.fmean(self._record.latest) if self._record.latest else None

    @property
    def summary(self) -> str:
        record, probed = self._record, self.probed
        parts = ["none has been compared with a full read yet"]
        if self.drift is not None:
            parts = [f"they are {_in_words(self.drift - probed.noise)}"]
        if probed.next_case:
            parts.append("the self-check has not finished")
        cases = zip(probed.outcomes, probed.verdicts, strict=True)
        parts += [f"no text is moved when {o.case}" for o, said in cases if said == "failed"]
        return "; ".join([*parts, *[_NEWS[record.stage]] * (record.stage != "usual")])

    def record(self, drift: float, *, is_judged: bool) -> None:
        record = self._record
        record.latest, record.audits = [*record.latest, drift][-_RECENT:], record.audits + 1
        log.info("A reply from moved text was %s.", _in_words(drift - self.probed.noise))
        if is_judged and record.stage != "stopped":
            record.drifts = [*record.drifts, drift][-_CONVINCING:]
            self._judge_replies()
        self._save()

    def _judge_replies(self) -> None:
        record = self._record
        if len(record.drifts) < _FEWEST:
            return
        drift = self._typical(record.drifts[-_RECENT:])
        if drift > HARMFUL_DRIFT:
            record.rest, record.stops = _FIRST_REST * 2**record.stops, record.stops + 1
            self._enter("stopped", drift)
        elif drift > HIGH_DRIFT:
            self._enter("wide", drift)
        elif len(record.drifts) == _CONVINCING and self._typical(record.drifts) < HIGH_DRIFT / 2:
            self._enter("usual", drift)

    def _typical(self, drifts: list[float]) -> float:
        """Above the noise, and without the worst quarter, since a near tie can drift a lot."""
        kept = sorted(drifts)[: 3 * len(drifts) // 4]
        return max(0, statistics.fmean(kept) - self.probed.noise)

    def record_exact_reply(self) -> None:
        """One that would have been spliced, had splicing not been stopped."""
        record = self._record
        if record.rest:
            record.rest -= 1
            record.outcomes = record.outcomes if record.rest else ()
            self._save()

    def record_outcome(self, outcome: Outcome) -> None:
        record = self._record
        record.outcomes = (*record.outcomes, outcome)
        probed = self.probed
        if probed.verdicts[-1] == "failed":
            log.warning(
                "This model answers wrongly from moved text when %s, so Tapster now reads "
                "what follows such a change.",
                outcome.case,
            )
        if probed.next_case is None:
            self._judge_probe(probed.drift or 0)
        self._save()

    def _judge_probe(self, drift: float) -> None:
        log.info("In the self-check, replies from moved text were %s.", _in_words(drift))
        if drift > HARMFUL_DRIFT:
            self._record.rest = None
            self._enter("stopped", drift)
        elif self._record.stage == "stopped":
            if self._record.rest == 0:
                self._enter("wide", drift)
        elif drift > HIGH_DRIFT:
            self._enter("wide", drift)

    def _enter(self, stage: Stage, drift: float) -> None:
        if stage != self._record.stage:
            self._record.stage, self._record.drifts = stage, []
            log.warning("Replies from moved text are %s, so %s.", _in_words(drift), _NEWS[stage])

    def _save(self) -> None:
        if self._file:
            # A record that cannot be kept is made again.
            with suppress(OSError):
                partial = self._file.with_suffix(".partial")
                partial.write_text(self._record.model_dump_json(), "utf-8")
                move_into_place(partial, self._file)
