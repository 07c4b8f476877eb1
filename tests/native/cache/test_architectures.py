import logging

import pytest

from tests.support.chats import NOISE, chat, distance_from_cold, turn, words
from tests.support.tiny_models import IM_START

pytestmark = pytest.mark.slow

CHECKPOINTED = ["sliding-window", "recurrent", "hybrid"]


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("llama", {}, "Cache: splices."),
        ("sliding-window", {"swa_full": True}, "Cache: splices."),
        ("sliding-window", {}, "splices, by editing saved state"),
        ("recurrent", {}, "from checkpoints, as the model's position encoding is not RoPE"),
        ("hybrid", {"swa_full": True}, "splices, by editing saved state"),
        ("m-rope", {}, "splices, by editing saved state"),
        ("absolute", {}, "of prefixes, as the model's position encoding is not RoPE"),
        ("llama", {"cache_type_k": "q4_0"}, "splices, by editing saved state"),
    ],
)
def test_start_up_says_which_reuse_applies(rig, caplog, kind, settings, said):
    caplog.set_level(logging.INFO)

    rig(kind, **settings)

    assert said in caplog.text


@pytest.mark.parametrize("kind", [*CHECKPOINTED, "m-rope", "absolute"])
def test_a_model_that_cannot_splice_or_is_unchecked_reuses_exactly_and_says_why(rig, kind):
    engine, cold = rig(kind), rig(kind)
    engine.complete(chat("a", 12), 10)

    swipe = engine.complete(chat("a", 12), 10)
    edited = engine.complete(chat("a", 6) + turn("lore") + chat("a", 7, first=6), 5)

    assert swipe.usage.evaluated_tokens == 1
    assert (edited.usage.exact_tokens // 100, edited.usage.moved_tokens) == (6, 0)
    assert edited.usage.no_splice_reason.startswith(("the model", "this kind of model"))
    assert max(distance_from_cold(reply, cold) for reply in (swipe, edited)) < NOISE


@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_evaluation_resumes_at_the_checkpoint_before_the_first_change(rig, kind):
    engine, cold = rig(kind, ctx_size=4608), rig(kind, ctx_size=4608)
    note, opening = turn("note", 30), [IM_START, *b"assistant\n"]
    first = chat("a", 36) + note + chat("a", 4, first=36) + opening
    engine.complete(first, forced=[*b"<think>hm</think>Hello. "])

    trimmed = engine.complete([*first, *b"Hello.", *turn("next")], 3)
    moved_note = engine.complete(chat("a", 38) + note + chat("a", 4, first=38) + opening, 3)

    assert len(first) - 1 <= trimmed.usage.exact_tokens <= len(first)
    assert 3600 <= moved_note.usage.exact_tokens <= 3602
    assert max(distance_from_cold(reply, cold) for reply in (trimmed, moved_note)) < NOISE


@pytest.mark.parametrize("swa_full", [False, True])
def test_a_short_prefix_is_right_after_its_window_has_passed(rig, swa_full):
    engine, cold = rig("sliding-window", swa_full=swa_full), rig("sliding-window")
    system = turn("system", 40)
    long = engine.complete(system + turn("first"), 1200)
    short = engine.complete(system + turn("first") + long.tokens + turn("short", 10), 3)

    new_chat = engine.complete(system + turn("second"), 3)

    assert short.usage.evaluated_tokens <= 11
    assert new_chat.usage.exact_tokens >= 40
    assert max(distance_from_cold(reply, cold) for reply in (short, new_chat)) < NOISE


@pytest.mark.parametrize("switched_chats", [False, True])
def test_a_full_sliding_window_splices_and_heals(rig, switched_chats):
    engine = rig("sliding-window", cache={"mode": "splice"}, swa_full=True)
    engine.complete(words("card", 200) + chat("a", 16))
    for first in range(1, 5):
        if switched_chats:
            engine.complete(chat("other", 18))
        prompt = words("card", 200) + words(first, 50) + chat("a", 16, first)
        assert engine.complete(prompt).usage.moved_tokens > 1400

    engine.heal()
    swipe = engine.complete(prompt, 3)

    assert (swipe.usage.moved_tokens, swipe.usage.evaluated_tokens) == (0, 1)
    assert distance_from_cold(swipe, rig("sliding-window")) < NOISE
