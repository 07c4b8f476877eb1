"""The engine probes and audits itself, and both can fail."""

import logging
from dataclasses import replace

import pytest

from tapster.native.cache.planning.chooser import FAILED_KIND
from tapster.native.fidelity.audit import STOPPED, UNCHECKED
from tapster.native.fidelity.cases import CASES, Turns
from tapster.native.fidelity.drift import Prediction
from tests.native.fidelity.test_audit import WRONG, probe
from tests.support.chats import NOISE, chat, distance_from_cold, line, with_lore
from tests.support.models import smol_model
from tests.support.rig import mean_kl
from tests.support.tiny_models import IM_END

pytestmark = pytest.mark.slow

YARN = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 2048}
CHATML = Turns(
    "<|im_start|>user\n",
    "<|im_end|>\n<|im_start|>assistant\nI have read it.<|im_end|>\n<|im_start|>user\n",
    "<|im_end|>\n<|im_start|>assistant\n",
)


def turn_wrongly(engine):
    for rotations in engine.cache.pool._editor.rotations:
        rotations[:] = [replace(rotation, speeds=-rotation.speeds) for rotation in rotations]


@pytest.fixture
def strict_limits(monkeypatch):
    """A random model of one layer cares little for positions, but a right splice costs it nothing."""
    monkeypatch.setattr("tapster.native.fidelity.audit.HIGH_DRIFT", 0.001)
    monkeypatch.setattr("tapster.native.fidelity.audit.HARMFUL_DRIFT", 0.002)


def test_a_wrong_rotation_fails_the_check_of_a_real_model(rig):
    # These keys move by editing saved state. The test of `tapster check` passes them unspoilt.
    engine = rig(smol_model(), cache_type_k="bf16")
    engine.probe(CHATML)
    turn_wrongly(engine)

    engine.heal()

    assert engine.audit.ban or engine.audit.probed.failed_kinds


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid"])
@pytest.mark.parametrize("turns", [Turns(), CHATML])
def test_every_case_splices_and_gibberish_passes_none(rig, kind, turns):
    engine = rig(kind, ctx_size=1024)
    engine.probe(turns)

    engine.heal()

    probed = engine.audit.probed
    assert probed.verdicts == ["void"] * len(CASES)
    assert probed.drift > 10 * probed.noise and probed.noise < NOISE / 100
    assert not engine.cache.store.entries


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid"])
@pytest.mark.parametrize("bans_phrases", [False, True])
def test_healing_measures_the_drift_of_the_reply_that_was_given(rig, kind, bans_phrases, caplog):
    caplog.set_level(logging.INFO)
    engine = rig(kind, cache={"mode": "splice"})
    engine.complete(with_lore(0))
    # A banned phrase takes tokens back. A "c" comes only where both other letters are ruled out.
    sampling = {"banned_phrases": ("aab", "bb"), "logit_bias": ((97, 100), (98, 100), (99, 60))}
    spliced = engine.complete(with_lore(1), 8, sampling=sampling if bans_phrases else {})

    engine.heal()

    said = list(spliced.text.encode()) if bans_phrases else spliced.tokens
    unhealed = rig(kind, cache={"mode": "splice"})
    unhealed.complete(with_lore(0))
    cold = engine.complete(with_lore(1), forced=said, cache_mode="off")
    given = unhealed.complete(with_lore(1), forced=said).logprobs
    drifts = [
        Prediction.of(own).drift_from(row) for own, row in zip(given, cold.logprobs, strict=True)
    ]
    assert engine.audit.drift == pytest.approx(sum(drifts) / len(drifts), rel=0.05)
    true = mean_kl(cold.logprobs, given)
    assert bans_phrases or 0.5 * true < engine.audit.drift < 1.05 * true
    assert "A reply from moved text was" in caplog.text


@pytest.mark.parametrize(("mode", "stops"), [("auto", True), ("splice", False)])
def test_a_wrong_rotation_stops_auto_unless_the_caller_insisted(
    rig, tmp_path, caplog, strict_limits, mode, stops
):
    engine = rig("llama", layers=1, folder=tmp_path, **YARN)
    engine.heal()
    turn_wrongly(engine)

    moved = []
    for number in range(7):
        moved.append(engine.complete(with_lore(number), 8, cache_mode=mode).usage.moved_tokens)
        engine.heal()
    engine.close()
    restarted = rig("llama", layers=1, folder=tmp_path, **YARN)
    restarted.complete(with_lore(0))

    assert min(moved[1:5]) > 1100 and (moved[5:] == [0, 0]) == stops
    assert ("no longer moves text" in caplog.text) == stops
    assert (restarted.complete(with_lore(12)).usage.no_splice_reason == STOPPED) == stops
    assert restarted.scheduler.policy.splices_cuts("auto") != stops
    assert restarted.complete(with_lore(13), cache_mode="splice").usage.moved_tokens


def test_wide_seams_are_used(rig):
    engine = rig()
    probe(engine.audit, 0.07)
    engine.complete(with_lore(0))

    assert 800 < engine.complete(with_lore(1)).usage.moved_tokens < 950


@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_unmeasured_family_splices_in_auto_only_after_its_check(rig, is_wrong, strict_limits):
    engine = rig("m-rope", layers=1)
    if is_wrong:
        turn_wrongly(engine)
    engine.complete(with_lore(0))
    for number in range(1, 4):
        # A request breaks the check off, and it goes on afterwards.
        for _ in range(8 * number):
            engine.idle_step()
        assert engine.complete(with_lore(number)).usage.no_splice_reason == UNCHECKED

    engine.heal()

    usage = engine.complete(with_lore(5)).usage
    assert (usage.moved_tokens > 0, usage.no_splice_reason) == (
        (False, STOPPED) if is_wrong else (True, None)
    )
    assert all(entry.owner == "" for entry in engine.cache.store.entries)


def test_only_the_kind_of_change_that_a_model_failed_is_exact(rig):
    engine, card, lore = rig(), [*line("card", 100), IM_END], line("lore", 60)
    probe(engine.audit, **WRONG)
    engine.complete(card + chat("a", 12))

    entered = engine.complete(lore + card + chat("a", 13))
    left = engine.complete(card + chat("a", 13, first=1), 3)
    dropped = engine.complete(card + chat("a", 13, first=2))

    assert entered.usage.moved_tokens > 1000 < dropped.usage.moved_tokens
    assert left.usage.no_splice_reason == FAILED_KIND
    assert distance_from_cold(left, rig()) < NOISE
