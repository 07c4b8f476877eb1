"""The record follows the evidence in both directions."""

import numpy as np
import pytest

from tapster.cli.check import verdict_on
from tapster.native.fidelity.audit import STOPPED, UNCHECKED, Audit
from tapster.native.fidelity.cases import CASES
from tapster.native.fidelity.drift import Prediction
from tapster.native.fidelity.probed import Outcome, Probed
from tests.support.rig import log_softmax, mean_kl


def outcomes(drift=0.0, noise=0.0, **first):
    """All cases pass, except for what is said of the first."""
    usual = {"moved_tokens": 300, "drifts": (drift,) * 8, "cold_seconds": 2, "spliced_seconds": 1}
    made = [
        Outcome(case=c.name, right=c.right, cold=c.right, spliced=c.right, noise=noise, **usual)
        for c in CASES
    ]
    return (made[0].model_copy(update=first), *made[1:])


def probe(audit, *arguments, **first):
    for outcome in outcomes(*arguments, **first):
        audit.record_outcome(outcome)
    return audit


def stage_after(audit, drifts, *, is_judged=True):
    for drift in drifts:
        audit.record(drift, is_judged=is_judged)
    return "stopped" if audit.ban == STOPPED else "wide" if audit.wants_wide_seams else "usual"


@pytest.fixture
def audit():
    return probe(Audit(None, needs_check=False))


def test_a_prediction_measures_most_of_a_divergence():
    chance = np.random.default_rng(0)
    exact = chance.normal(0, 4, 5000).astype(np.float32)
    near = exact + chance.normal(0, 0.3, 5000).astype(np.float32)

    assert Prediction.of(exact).drift_from(exact) < 1e-6
    whole = mean_kl(log_softmax(exact), log_softmax(near))
    assert 0.5 * whole < Prediction.of(near).drift_from(exact) <= whole


@pytest.mark.parametrize(
    ("drift", "noise", "stage"),
    [
        (0.049, 0, "usual"),
        (0.051, 0, "wide"),
        (0.099, 0, "wide"),
        (0.101, 0, "stopped"),
        (0.14, 0.1, "usual"),
        (0.16, 0.1, "wide"),
        (0.21, 0.1, "stopped"),
    ],
)
def test_the_limits_count_above_the_models_own_noise(drift, noise, stage):
    by_replies = probe(Audit(None, needs_check=True), noise, noise)
    by_probe = probe(Audit(None, needs_check=True), drift, noise)

    assert stage_after(by_replies, [drift] * 8) == stage_after(by_probe, []) == stage


def test_outliers_change_nothing(audit):
    assert {stage_after(audit, [0.01, 3, 0.01, 0.01]) for _ in range(20)} == {"usual"}


def test_good_audits_narrow_the_seams_again(audit):
    assert stage_after(audit, [0.07] * 4) == "wide"
    assert stage_after(audit, [0.01] * 15) == "wide"
    assert stage_after(audit, [0.01]) == "usual"


def test_requests_that_insist_on_a_splice_are_shown_and_stop_nothing(audit):
    assert stage_after(audit, [1.0] * 50, is_judged=False) == "usual"
    assert audit.drift == 1


def test_a_stopped_model_is_probed_again_ever_more_rarely(tmp_path):
    file, rests = tmp_path / "record", []
    probe(Audit(file, needs_check=False))
    for _ in range(2):
        assert stage_after(Audit(file, needs_check=False), [0.5] * 4) == "stopped"
        restarted = Audit(file, needs_check=False)
        rests.append(0)
        while restarted.probed.next_case is None:
            restarted.record_exact_reply()
            rests[-1] += 1
        assert restarted.ban == STOPPED
        assert stage_after(probe(restarted), []) == "wide"

    assert rests == [32, 64]


def test_a_model_that_fails_the_probe_itself_stays_stopped():
    audit = probe(Audit(None, needs_check=False), 0.5)
    for _ in range(500):
        audit.record_exact_reply()

    assert (audit.ban, audit.probed.next_case) == (STOPPED, None)


def test_an_unmeasured_kind_of_model_waits_for_the_last_case():
    audit = Audit(None, needs_check=True)
    bans = [audit.record_outcome(outcome) or audit.ban for outcome in outcomes()]

    assert bans == [UNCHECKED] * (len(CASES) - 1) + [None]


WRONG = {"spliced": "red", "drifts": (2.0,) + (0.0,) * 7}


@pytest.mark.parametrize(
    ("found", "failed", "verdict", "is_harmed"),
    [
        (outcomes(0.01), set(), "splicing suits this model", False),
        (outcomes(0.07), set(), "splicing shows on this model", False),
        (outcomes(0.3), set(), "splicing changes this model's replies too much", True),
        (outcomes(**WRONG), {"left"}, "some changes mislead this model", True),
        (outcomes(spliced="red"), set(), "none, as 1 of the 6 cases", False),
        (outcomes(**WRONG, cold="red"), set(), "none, as 1 of the 6 cases", False),
        (outcomes(moved_tokens=0), set(), "none, as 1 of the 6 cases", False),
        (outcomes()[:3], set(), "none, as 3 of the 6 cases", False),
    ],
)
def test_the_verdict_follows_what_was_measured(found, failed, verdict, is_harmed):
    said, harms = verdict_on(Probed(found))

    assert (Probed(found).failed_kinds, harms) == (failed, is_harmed)
    assert said.startswith(verdict)
