import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.request import Constraint
from tapster.native.speculation import drafter, gain
from tapster.native.speculation.lookup import look_up
from tests.support.chats import NOISE, chat, distance_from_cold, words
from tests.support.models import smol_model
from tests.support.tiny_heads import write_model_with_head
from tests.support.tiny_models import KINDS

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0}


@pytest.fixture
def eager(monkeypatch):
    """Tiny models gain nothing from drafts and are never confident, but must try them here."""
    monkeypatch.setattr(gain.StepCosts, "assumed", lambda self, tokens: 1)
    monkeypatch.setattr(gain.StepCosts, "measured", lambda self, tokens: 1)
    monkeypatch.setattr(gain.Acceptance, "record", lambda self, *counts, was_trial: None)
    monkeypatch.setattr(drafter, "_LEAST_CONFIDENCE", 1e-9)


def in_all(engine):
    return sum(engine.fit.use.gpus, engine.fit.use.ram)


def assert_some_were_right_and_some_wrong(engine):
    speculator = engine.scheduler.speculator
    assert 5 < speculator.accepted < speculator.drafted


def with_typos(tokens, every):
    return [
        32 + (token + 1) % 95 if n % every == every - 1 else token for n, token in enumerate(tokens)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_copied_drafts_leave_every_logit_and_the_cache_as_a_cold_runs(rig, kind, eager):
    engine, cold, passage = rig(kind), rig(kind, speculate="off"), words("passage", 200)
    prompt = chat("story", 2) + passage + words("ask", 10)

    reply = engine.complete(prompt, forced=with_typos(passage, 23))
    after = engine.complete(prompt + reply.tokens + words("next", 9), 4, cache_mode="exact")

    assert_some_were_right_and_some_wrong(engine)
    assert engine.scheduler.speculator.accepted > 100
    assert max(distance_from_cold(each, cold) for each in (reply, after)) < NOISE
    assert after.usage.evaluated_tokens < 30


@pytest.mark.parametrize(
    "fields",
    [
        {"sampling": GREEDY},
        {"sampling": {"seed": 1, "top_k": 3, "repeat_penalty": 1.1, "dry_multiplier": 0.3}},
        {"sampling": {"seed": 2, "mirostat": 2, "mirostat_tau": 1}},
        {"sampling": {"seed": 3, "top_k": 4, "xtc_probability": 0.3}, "logprobs": 2},
        {
            "sampling": {"seed": 4, "temperature": 0.5, "banned_phrases": ("aba", "cc", "bcab")},
            "constraint": Constraint(kind="regex", source="[abc ]{90}", field="regex"),
        },
    ],
)
@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid", "recurrent"])
def test_a_draft_model_changes_no_seeded_reply(rig, tiny_model, kind, fields, eager):
    engine, prompt = rig(kind, model_draft=str(tiny_model("llama"))), chat("story", 3)

    reply = engine.complete(prompt, 120, **fields)

    plain = rig(kind, speculate="off").complete(prompt, 120, **fields)
    assert (reply.text, reply.done.finish) == (plain.text, plain.done.finish)
    assert engine.scheduler.speculator.accepted < engine.scheduler.speculator.drafted > 40


def test_a_model_that_drafts_for_itself_is_always_right_and_stops_at_a_stop(
    rig, tiny_model, eager, monkeypatch
):
    # Copied drafts would be counted too.
    monkeypatch.setattr("tapster.native.engine.speculator.look_up", lambda *_: None)
    prompt, plain = chat("story", 3), rig(speculate="off")
    text = plain.complete(prompt, 60, sampling=GREEDY).text
    stop = text[20:40]
    engine = rig(model_draft=str(tiny_model("llama")))

    reply = engine.complete(prompt, 60, sampling=GREEDY, stop=(stop,))

    assert reply.text == text[: text.index(stop)]
    assert engine.scheduler.speculator.accepted >= 0.8 * engine.scheduler.speculator.drafted > 10


def test_unseeded_drafted_replies_have_the_models_distribution(rig, tiny_model, eager):
    engine, plain = rig(model_draft=str(tiny_model("llama"))), rig(speculate="off")
    prompt, draws = chat("story", 1), 600

    def chances(start):
        logprobs = plain.complete(prompt + list(start)).logprobs[0]
        two = np.argsort(logprobs)[-2:]
        return zip(two.tolist(), np.exp(logprobs[two]) / np.exp(logprobs[two]).sum(), strict=True)

    expected = {(): draws}
    for _ in range(3):
        expected = {(*s, t): n * p for s, n in expected.items() for t, p in chances(s)}
    counts = Counter(
        tuple(engine.complete(prompt, 4, sampling={"top_k": 2, "seed": seed}).tokens[:3])
        for seed in range(draws)
    )

    assert_some_were_right_and_some_wrong(engine)
    # The 99.9th percentile of chi-squared with seven degrees of freedom.
    assert sum((counts[reply] - n) ** 2 / n for reply, n in expected.items()) < 24.3


def test_an_mtp_head_drafts_and_changes_nothing(rig, tmp_path, eager):
    model = write_model_with_head(tmp_path / "head.gguf", reads_state=False)
    engine, prompt = rig(model, speculate="mtp", threads=1), chat("story", 3)
    sampling = {"seed": 0, "repeat_penalty": 1.3}

    reply = engine.complete(prompt, 80, sampling=sampling)

    assert_some_were_right_and_some_wrong(engine)
    assert (
        reply.tokens
        == rig(model, speculate="off", threads=1).complete(prompt, 80, sampling=sampling).tokens
    )
    assert in_all(engine).kv > in_all(rig(model)).kv


def test_the_head_is_given_the_hidden_state_of_the_token_before(rig, tmp_path, eager):
    """That state predicts the last token, so a head that passes it on drafts that token again."""
    engine = rig(
        write_model_with_head(tmp_path / "head.gguf", reads_state=True), speculate="mtp", threads=1
    )
    head, repeated = engine.scheduler.speculator._drafter, []
    propose = head.propose

    def watched(tokens, most):
        draft = propose(tokens, most)
        repeated.extend(token == tokens[-1] for token in draft[:1])
        return draft

    head.propose = watched
    engine.complete(chat("story", 1), 30, sampling=GREEDY)

    assert len(repeated) > 5 and all(repeated)


def test_a_drafter_that_does_not_pay_is_rested(rig, tiny_model):
    engine = rig(model_draft=str(tiny_model("llama", 8)))

    engine.complete(chat("story", 3), 400, sampling={"seed": 0})

    assert "the draft model did not pay and is resting" in engine.scheduler.speculator.summary


def test_a_resting_drafter_is_still_tried_but_on_under_one_step_in_a_hundred():
    acceptance, tried = gain.Acceptance(0.1), 0

    for _ in range(10_000):
        if acceptance.is_due():
            tried += 1
            acceptance.record(1, 0, 0.1, was_trial=True)

    assert 50 < tried < 100


def test_a_drafter_is_dropped_and_taken_up_again_within_twenty_drafts():
    acceptance, cost = gain.Acceptance(0.1), gain.StepCosts(is_on_gpu=False).assumed

    def length_after(right):
        for _ in range(20):
            acceptance.record(1, right, 0.1, was_trial=True)
        chances = [acceptance.chance] * 8
        return gain.best_length(chances, cost, replays=False, each=acceptance.cost).length

    assert [bool(length_after(right)) for right in (1, 0, 1)] == [True, False, True]
    assert acceptance.is_due()


@pytest.mark.parametrize("chance", [0.75, 0.85, 0.9, 0.95])
def test_on_a_cpu_a_draft_fills_whole_tiles_of_four(chance):
    costs = gain.StepCosts(is_on_gpu=False)

    choice = gain.best_length([chance] * 15, costs.measured, replays=False, each=0.1)

    assert (1 + choice.length) % 4 == 0


def test_lookups_that_keep_missing_are_no_longer_tried(rig):
    # On a GPU, a draft costs so little that even these pay.
    engine, chance = rig(device="none"), random.Random(0)
    letters = chance.choices(b"abcd", k=900)

    engine.complete(letters[:500], forced=letters[500:], sampling={"seed": 0})

    assert engine.scheduler.speculator.drafted < 100


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"speculate": "mtp"}, "has no MTP head"),
        ({"model_draft": "recurrent"}, "cannot take a token back"),
        ({"model_draft": "real"}, "vocabularies differ"),
    ],
)
def test_a_drafter_that_cannot_work_is_named_and_left_out(
    rig, tiny_model, caplog, settings, warning
):
    if draft := settings.get("model_draft"):
        settings = {"model_draft": str(smol_model() if draft == "real" else tiny_model(draft))}

    assert rig(**settings).complete(chat("story", 1), 5).usage.reply_tokens == 5
    assert warning in caplog.text


def test_the_fit_counts_the_draft_model(rig, tiny_model):
    alone, drafted = in_all(rig()), in_all(rig(model_draft=str(tiny_model("llama"))))

    assert drafted.model == 2 * alone.model and drafted.kv > alone.kv


def test_the_real_model_copies_a_text_in_fewer_steps_and_the_same_words(rig):
    passage = (
        "The barge left Saltgate before dawn, with nine barrels of eels and a crate of lamp oil. "
        "Maren kept to the slow side of the river, where the reeds grow tall."
    )
    prompt = f"{passage}\n\n{passage}\n\n{passage[:20]}"
    engine = rig(smol_model())

    reply = engine.complete(prompt, 32, sampling=GREEDY)

    assert (
        reply.text == rig(smol_model(), speculate="off").complete(prompt, 32, sampling=GREEDY).text
    )
    assert engine.scheduler.speculator.accepted >= 20


@given(st.lists(st.integers(-1, 2), min_size=1, max_size=80))
def test_a_lookup_gives_what_followed_the_latest_longest_match(tokens):
    found = look_up(np.array(tokens, np.int32), 5)

    matches = [
        (size, end)
        for size in range(2, 9)
        for end in range(size, len(tokens))
        if tokens[end - size : end] == tokens[-size:]
    ]
    size, end = max(matches, default=(0, len(tokens)))
    following = [*tokens[end : end + 5], -1]
    following = following[: following.index(-1)]
    assert (found and (found.matched, found.following.tolist())) == (
        (size, following) if following else None
    )
