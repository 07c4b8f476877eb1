"""The cache audits itself, and the audit can fail."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from tapster.native.cache.audit import STOPPED, UNCHECKED, Prediction
from tests.support.chats import chat, turn, words
from tests.support.models import smol_model
from tests.support.rig import log_softmax, mean_kl

pytestmark = pytest.mark.slow

YARN = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 2048}


def with_lore(number):
    return words("card", 100) + words(("lore", number), 60 + 37 * number) + chat("a", 12)


def turn_wrongly(engine):
    for rotations in engine.cache.pool._editor.rotations:
        rotations[:] = [replace(rotation, speeds=-rotation.speeds) for rotation in rotations]


@pytest.fixture
def strict_limits(monkeypatch):
    """A random model of one layer cares little for positions, but a right splice costs it nothing."""
    monkeypatch.setattr("tapster.native.cache.audit.HIGH_DRIFT", 0.001)
    monkeypatch.setattr("tapster.native.cache.audit.HARMFUL_DRIFT", 0.002)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_wrong_rotation_fails_the_check_of_a_real_model(rig, is_wrong):
    # These keys move by editing saved state.
    engine = rig(smol_model(), cache_type_k="bf16")
    if is_wrong:
        turn_wrongly(engine)

    engine.heal()

    assert engine.audit.ban == (STOPPED if is_wrong else None)


def test_a_prediction_measures_most_of_a_divergence():
    chance = np.random.default_rng(0)
    exact = chance.normal(0, 4, 5000).astype(np.float32)
    near = exact + chance.normal(0, 0.3, 5000).astype(np.float32)

    assert Prediction.of(exact).drift_from(exact) < 1e-6
    whole = mean_kl(log_softmax(exact), log_softmax(near))
    assert 0.5 * whole < Prediction.of(near).drift_from(exact) <= whole


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid"])
def test_healing_measures_the_drift_of_the_reply_that_was_given(rig, kind, caplog):
    caplog.set_level(logging.INFO)
    engine = rig(kind, cache={"mode": "splice"})
    engine.complete(with_lore(0))
    spliced = engine.complete(with_lore(1), 8)

    engine.heal()

    cold = engine.complete(with_lore(1), forced=spliced.tokens, cache_mode="off")
    true = mean_kl(cold.logprobs, spliced.logprobs)
    assert 0.5 * true < engine.audit.drift < 1.05 * true and "from the exact one" in caplog.text


def test_a_wrong_rotation_widens_the_seams_and_then_stops_auto_for_good(
    rig, tmp_path, caplog, strict_limits
):
    engine = rig("llama", layers=1, folder=tmp_path, **YARN)
    engine.heal()
    turn_wrongly(engine)

    usages = []
    for number in range(11):
        usages.append(engine.complete(with_lore(number), 8).usage)
        engine.heal()
    engine.close()
    restarted = rig("llama", layers=1, folder=tmp_path, **YARN)
    restarted.complete(with_lore(0))

    moved = [usage.moved_tokens for usage in usages]
    assert min(moved[1:5]) > 1100 and 800 < max(moved[5:9]) < 950 and moved[9:] == [0, 0]
    assert "seams are now wider" in caplog.text and "reuses only what is exact" in caplog.text
    assert restarted.complete(with_lore(12)).usage.no_splice_reason == STOPPED
    assert restarted.complete(with_lore(13), cache_mode="splice").usage.moved_tokens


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


@pytest.mark.parametrize(
    ("speed", "mode", "evaluated"),
    [(400, "auto", 137), (1500, "auto", 300), (20_000, "auto", 1297), (20_000, "splice", 137)],
)
def test_auto_splices_only_to_save_a_wait_and_spends_the_rest_on_seams(
    rig, monkeypatch, speed, mode, evaluated
):
    engine = rig(cache={"mode": mode, "noticed_seconds": 0.2})
    policy = engine.scheduler._policy
    policy.record_reading(speed, 1.0)
    monkeypatch.setattr(policy, "record_reading", lambda *_: None)
    engine.complete(with_lore(0))

    assert engine.complete(with_lore(1)).usage.evaluated_tokens == pytest.approx(evaluated, abs=2)


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid"])
def test_every_speaker_heals_despite_a_side_request(rig, kind):
    engine = rig(kind, cache={"mode": "splice"})
    prompts = [
        words("system", 40) + turn(speaker, 200) + chat("a", 10 + number)
        for number, speaker in enumerate("ABC")
    ]
    for prompt in (*prompts, words("Which expression suits this?", 150)):
        engine.complete(prompt)

    engine.heal()

    swipes = [engine.complete(prompt).usage for prompt in prompts]
    assert [(usage.moved_tokens, usage.evaluated_tokens) for usage in swipes] == [(0, 1)] * 3


def test_a_short_chat_splices_when_more_lore_leaves_than_text_stays(rig):
    engine, opening, rest = rig(), words("system", 30), words("card", 300) + chat("a", 3)
    engine.complete(opening + words("lore", 900) + rest)

    again = engine.complete(opening + rest + turn("new", 30)).usage
    excerpt = rig()
    excerpt.complete(opening + words("lore", 900) + rest)
    summary = excerpt.complete(words("Sum this up", 30) + rest).usage

    assert again.evaluated_tokens < 120
    assert summary.moved_tokens == 0 and "too small a part" in summary.no_splice_reason


def test_saved_cells_with_a_gap_are_never_restored_and_are_discarded(rig):
    engine = rig()
    engine.complete(chat("a", 10))
    engine.complete(chat("b", 10))
    damaged = engine.cache.store.entries[0]
    del damaged.extents[1]

    with pytest.raises(Exception, match="lacks some of its cells"):
        engine.complete(chat("a", 11))
    engine.cache.reset_pool()

    assert damaged not in engine.cache.store.entries
    assert engine.complete(chat("a", 11)).usage.cached_tokens <= 1


def test_the_latest_chat_is_written_first_and_old_versions_last(rig, tmp_path):
    engine = rig(folder=tmp_path)
    for prompt in (with_lore(0), with_lore(1), chat("b", 5)):
        engine.complete(prompt)

    assert [len(entry.tokens) for entry in engine.cache.store.worth_writing()] == [500, 1397, 1360]
