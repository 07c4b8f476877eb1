"""The 135M model, where moved cells do carry their old context."""

import numpy as np
import pytest

from bench.traces import chatml, read_trace
from tests.support.models import one_layer_model, smol_model
from tests.support.rig import mean_kl

pytestmark = pytest.mark.slow


def test_a_deleted_word_is_forgotten_at_any_depth(rig):
    engine = rig(smol_model(), ctx_size=2304)
    replies = [turn.reply.strip()[:300] for turn in read_trace("long")]
    history = [
        chatml(("user", "assistant")[n % 2], f"{text} I look at it.")
        for n, text in enumerate(replies[:14])
    ]
    question = chatml("user", "What is the cube made of?")
    question += "<|im_start|>assistant\nThe cube is made of"
    (word, *_) = engine.vocabulary.tokenize(" toothpaste")

    def prompt(depth, thing):
        named = chatml("user", f"The cube is made of {thing}. I put it on the table.")
        return "".join([*history[:-depth], named, *history[-depth:], question])

    for depth in (12, 4, 1):
        before = engine.complete(prompt(depth, "toothpaste"), cache_mode="exact", owner="a")
        spliced = engine.complete_from(
            engine.set_aside(), prompt(depth, "something"), cache_mode="splice"
        )
        after = engine.complete(prompt(depth, "something"), owner="a")
        cold = engine.complete(prompt(depth, "something"), cache_mode="off")

        named, deleted, never = (
            np.exp(reply.logprobs[0, word]) for reply in (before, spliced, cold)
        )
        assert spliced.usage.moved_tokens > 0 or depth == 1
        assert deleted < 3 * never
        assert named > 0.5 > 1000 * never
        assert mean_kl(cold.logprobs, spliced.logprobs) < 0.05
        assert after.usage.moved_tokens == 0 and mean_kl(cold.logprobs, after.logprobs) < 0.005


def evaluated_in(rig, name, *, pauses=False, mode="auto"):
    """For each turn of a recorded chat."""
    engine = rig(one_layer_model(), cache={"mode": mode}, ctx_size=4096, ahead=pauses)
    evaluated = []
    for turn in read_trace(name):
        evaluated.append(engine.complete(turn.prompt).usage.evaluated_tokens)
        engine.complete(turn.prompt + turn.reply, 0)
        if pauses:
            engine.heal()
    return evaluated


@pytest.mark.parametrize(
    ("name", "new_tokens"),
    [
        ("growing", 744),
        ("lorebook", 1614),
        ("group", 1570),
        ("edits", 3670),
        ("macros", 604),
        ("summary", 761),
    ],
)
def test_recorded_chats_evaluate_little_more_than_their_new_tokens(rig, name, new_tokens):
    # In `auto` an edit is exact, and so is a macro until it has been learned.
    evaluated = evaluated_in(rig, name, mode="splice" if name in ("edits", "macros") else "auto")

    assert new_tokens <= sum(evaluated[1:]) <= (1.1 if name == "growing" else 1.5) * new_tokens


def test_after_a_pause_lore_at_depth_evaluates_little_more_than_its_new_tokens(rig):
    assert sum(evaluated_in(rig, "lore-at-depth", pauses=True)[3:]) <= 1.2 * 576


def test_a_macro_is_spliced_from_the_fourth_turn_on(rig):
    assert max(evaluated_in(rig, "macros")[3:]) < 100
