"""With one layer a cell depends only on its token and position, so a right splice equals cold."""

import numpy as np
import pytest

from tapster.native.libllama.context import Slice
from tests.support.chats import NOISE, chat, distance_from_cold, turn, words

CARD, LORE = words("card", 300), words("lore", 70)
OLD, NEW = CARD + chat("a", 10), CARD + LORE + chat("a", 10, first=1)
CHANGES = {
    "insertion and deletion": NEW,
    "another card": words("other", 250) + chat("a", 11),
    "move": CARD + chat("a", 5, first=5) + chat("a", 5) + turn("new"),
    "repeat": CARD + LORE + chat("a", 10) + chat("a", 2, first=3) + turn("new"),
}


@pytest.fixture
def rig(rig):
    """Many of these changes are none that a frontend makes, so `auto` would not splice them."""
    return lambda *model, cache=(), **settings: rig(
        *model, cache={"mode": "splice", **dict(cache)}, **settings
    )


@pytest.mark.parametrize("prompt", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("switched_chats", [False, True])
@pytest.mark.parametrize("flash_attn", ["on", "off"])
def test_moved_cells_land_at_their_positions(rig, prompt, switched_chats, flash_attn):
    engine = rig(layers=1, flash_attn=flash_attn)
    engine.complete(OLD)
    if switched_chats:
        engine.complete(chat("other", 15))

    reply = engine.complete(prompt, 5)

    usage = reply.usage
    assert usage.moved_tokens > 850
    assert usage.exact_tokens + usage.moved_tokens + usage.evaluated_tokens == len(prompt)
    assert distance_from_cold(reply, rig(layers=1)) < NOISE


def test_a_splice_runs_beside_other_replies_and_leaves_them_alone(rig):
    engine = rig(ctx_size=4096)
    engine.complete(OLD)
    other = engine.submit(chat("other", 4), 60)
    while len(other.tokens) < 5:
        engine.scheduler.step()

    spliced = engine.complete(NEW, 5)

    assert spliced.usage.moved_tokens > 850
    assert distance_from_cold(other, rig()) < NOISE


def test_an_abort_between_splice_steps_records_only_what_is_there(rig):
    engine, prompt = rig(layers=1), CHANGES["move"]
    engine.complete(OLD)
    aborted = engine.submit(prompt, 5)
    engine.scheduler.step()
    aborted.job.cancel()
    engine.run()

    again = engine.complete(prompt, 5)

    assert 0 < aborted.usage.moved_tokens < 600
    assert distance_from_cold(again, rig(layers=1)) < NOISE


def test_a_swipe_after_a_splice_evaluates_one_token_and_ten_leave_no_trace(rig):
    engine = rig()
    engine.complete(OLD)
    first = engine.complete(NEW, 30)

    swipes = [engine.complete(NEW, 30) for _ in range(11)]

    assert {swipe.usage.evaluated_tokens for swipe in swipes} == {1}
    assert np.abs(swipes[-1].logprobs[0] - first.logprobs[0]).max() < NOISE


@pytest.mark.parametrize(
    ("default", "fields", "reason"),
    [
        ("auto", {"sampling": {"seed": 1}}, "the request fixes a seed"),
        ("auto", {"sampling": {"temperature": 0}}, "the request has temperature 0"),
        ("auto", {"cache_mode": "exact"}, "cache_mode is exact"),
        ("exact", {}, "cache_mode is exact"),
    ],
)
def test_exact_matches_cold_even_after_spliced_turns(rig, default, fields, reason):
    engine, cold = rig(cache={"mode": default}), rig()
    engine.complete(OLD)
    spliced = engine.complete(NEW, cache_mode="splice", sampling={"seed": 1})

    exact = engine.complete(NEW, 5, **fields)

    assert distance_from_cold(spliced, cold) > 5 * NOISE
    assert distance_from_cold(exact, cold) < NOISE
    assert (exact.usage.moved_tokens, exact.usage.no_splice_reason) == (0, reason)
    assert exact.usage.exact_tokens >= len(CARD + LORE)


def test_off_neither_reads_nor_keeps(rig):
    engine = rig()
    engine.complete(OLD)

    assert engine.complete(OLD, cache_mode="off").usage.cached_tokens == 0
    engine.complete(chat("b", 3)[1:], cache_mode="off")
    assert engine.complete(chat("b", 3)[1:]).usage.cached_tokens == 0


def test_owners_share_nothing(rig):
    engine = rig()
    engine.complete(OLD, owner="one")

    assert engine.complete(OLD, owner="two").usage.cached_tokens == 0
    assert engine.complete(OLD, owner="one").usage.evaluated_tokens == 1


def test_healing_makes_the_latest_chat_exact(rig):
    engine = rig()
    engine.complete(OLD)
    engine.complete(NEW, 5)

    engine.heal()
    engine.complete(chat("other", 15))
    swipe = engine.complete(NEW, 5)

    assert (swipe.usage.exact_tokens, swipe.usage.evaluated_tokens) == (len(NEW) - 1, 1)
    assert distance_from_cold(swipe, rig()) < NOISE


def test_partial_healing_is_kept_and_an_interrupted_slice_loses_nothing(rig):
    engine = rig(layers=1)
    engine.complete(OLD)
    engine.complete(NEW)
    before = engine.healer.unhealed

    engine.heal_slice(200)
    healed = engine.healer.unhealed
    engine.heal_slice(200, is_interrupted=True)
    swipe = engine.complete(NEW, 5)

    assert before - healed == 200
    # A GPU finishes the slice that it has begun.
    assert len(NEW) - swipe.usage.exact_tokens in (healed, healed - 200)
    assert swipe.usage.evaluated_tokens == 1
    assert distance_from_cold(swipe, rig(layers=1)) < NOISE


def test_shifted_keys_turn_exactly_once_wherever_a_step_is_broken_off(rig):
    context, tokens = rig().context, np.array(CARD, np.int32)

    def logits_after(checks):
        context.clear()
        context.decode([Slice(0, 0, tokens[:100])])
        context.shift(0, 50)
        part, countdown = Slice(0, 150, tokens[100:110], wants_logits=True), iter(range(checks))
        context.decode_unless(part, lambda: next(countdown, None) is None)
        context.remove(0, 150)
        return context.decode([part])[0].copy()

    unbroken = logits_after(10_000)
    for checks in range(12):
        assert np.abs(logits_after(checks) - unbroken).max() < NOISE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "noise"),
    [
        ({}, NOISE),
        ({"rope_scaling": "linear", "rope_scale": 2}, NOISE),
        ({"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, 0.05),
        ({"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 256}, NOISE),
    ],
    ids=["f16", "linear", "q8_0", "yarn"],
)
def test_two_hundred_turns_at_full_context_do_not_drift(rig, settings, noise):
    engine, cold = rig(layers=1, ctx_size=1024, **settings), rig(layers=1, **settings)
    # YaRN's keys move by editing saved state, which waits for the self-check.
    engine.heal()
    history, distances, moved = [], [], 0
    for number in range(200):
        if number % 5 != 4:
            history += turn("a repeated line" if number % 3 else number, 40)
        del history[: max(0, len(history) - 880)]

        reply = engine.complete(CARD[:140] + history, 4)

        assert engine.cache.store.entries[-1].tokens.tolist()[:-3] == CARD[:140] + history
        moved += reply.usage.moved_tokens
        if number % 10 == 3:
            distances.append(distance_from_cold(reply, cold))
    assert moved > 100_000
    assert max(distances) < noise
    assert np.mean(distances[-6:]) < 1.5 * np.mean(distances[6:12]) + NOISE / 4
