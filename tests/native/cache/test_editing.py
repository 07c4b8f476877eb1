"""Splicing by editing saved state, on a tiny model of every family that needs it."""

import logging
import random
from dataclasses import replace

import numpy as np
import pytest

from tapster.native.cache.blocks import Extent, RamBlock
from tapster.native.libllama.context import Slice
from tapster.native.loading import rotations
from tests.support.chats import NOISE, chat, distance_from_cold, turn, words

pytestmark = pytest.mark.slow

SPLICE = {"mode": "splice"}
YARN = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 2048}
FAMILIES = {
    "window": ("sliding-window", {}),
    "per-layer heads": ("per-layer-heads", {}),
    "hybrid": ("hybrid", {}),
    "M-RoPE": ("m-rope", {}),
    "YaRN": ("llama", YARN),
    "YaRN with a whole window": ("sliding-window", YARN | {"swa_full": True}),
    "transposed values": ("sliding-window", {"flash_attn": "off"}),
    "bf16": ("llama", {"cache_type_k": "bf16", "cache_type_v": "bf16"}),
    "q8_0 window": ("sliding-window", {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}),
    "q4_0": ("llama", {"cache_type_k": "q4_0"}),
    "iq4_nl": ("llama", {"cache_type_k": "iq4_nl", "flash_attn": "off"}),
}
ROUNDED_FINELY = [
    name for name, (_, settings) in FAMILIES.items() if "cache_type_k" not in settings
]


@pytest.fixture
def family(rig):
    def open_rig(name, cache=SPLICE, **more):
        kind, settings = FAMILIES[name]
        return rig(kind, cache=cache, **settings | more)

    return open_rig


@pytest.mark.parametrize("name", FAMILIES)
def test_a_moved_state_is_as_close_to_a_cold_run_there_as_two_cold_runs_are(family, name):
    engine = family(name)
    context, editor = engine.context, engine.cache.pool._editor
    prompt, reply = np.array(words("prompt", 200), np.int32), words("reply", 8)

    def read(position):
        context.clear()
        context.decode([Slice(0, position, prompt)])

    def logits(position):
        steps = (
            Slice(0, position + 200 + n, np.array([t], np.int32), True) for n, t in enumerate(reply)
        )
        return np.array([context.decode([step])[0].copy() for step in steps])

    still = [[replace(r, speeds=0 * r.speeds) for r in cache] for cache in editor.rotations]
    read(0)
    saved, unmoved = context.save(0), logits(0)
    errors, floors, unturned = [], [], []
    for distance in (100, 1000, 10_000, 30_000):
        read(distance)
        cold = logits(distance)
        floors.append(np.abs(unmoved - cold).max())
        for results, own in (
            (errors, editor),
            (unturned, replace(editor, rotations=still)),
        ):
            (moved,) = own.moved([Extent(distance, distance + 200, 0, RamBlock(saved))])
            if len(recurrent := editor.layout.parse(moved).recurrent):
                recurrent[4:8].view(np.int32)[0] += distance
            context.clear()
            context.restore(0, moved)
            results.append(np.abs(logits(distance) - cold).max())

    assert max(errors) <= 2 * max(floors) < min(unturned)


def edits():
    """Lore comes and goes, old messages drop out, speakers change, and the chat grows."""
    chance, opening, first = random.Random(0), words("system", 40), 0
    for number in range(8):
        first += number % 2
        lore = turn(("lore", chance.randrange(3)), 80) * (number % 3 > 0)
        yield (
            opening
            + turn(("card", number // 2 % 2), 200)
            + lore
            + chat("a", 12 + number - first, first)
        )


@pytest.mark.parametrize("name", ["window", "M-RoPE", "YaRN", "transposed values"])
@pytest.mark.parametrize("ram", [0, 64])
def test_with_one_layer_a_splice_equals_a_cold_run(family, name, ram):
    engine, cold = (
        family(name, SPLICE | {"ram_mib": ram}, layers=1, ctx_size=2560),
        family(name, layers=1, ctx_size=2560),
    )

    replies = [engine.complete(prompt, 5) for prompt in edits()]

    assert max(distance_from_cold(reply, cold) for reply in replies) < NOISE
    assert sum(reply.usage.moved_tokens > 800 for reply in replies) >= (6 if ram else 0)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_evaluates_little_more_than_is_new(family, name):
    engine = family(name, ctx_size=2560)

    _, *replies = [engine.complete(prompt, 5) for prompt in edits()]

    assert sum(reply.usage.evaluated_tokens for reply in replies) < 3 * (7 * 100 + 200 + 3 * 80)


@pytest.mark.parametrize("name", ROUNDED_FINELY)
def test_healing_and_exact_mode_give_a_cold_runs_answer_after_any_splice(family, name, tmp_path):
    engine, cold, chance = (
        family(name, ctx_size=2560, folder=tmp_path),
        family(name, ctx_size=2560),
        random.Random(1),
    )
    for number, prompt in enumerate(edits()):
        spliced = engine.complete(prompt, 5)
        for _ in range(chance.randrange(30)):
            engine.idle_step()
        # Broken off in the middle of a step.
        engine.heal_slice(64, is_interrupted=True)
        if number % 3 == 2:
            assert distance_from_cold(engine.complete(prompt, 3, cache_mode="exact"), cold) < NOISE

    engine.heal()
    swipe = engine.complete(prompt, 3)
    engine.write_to_disk()
    engine.close()
    restarted = family(name, ctx_size=2560, folder=tmp_path)
    from_disk, edited = restarted.complete(prompt, 3), restarted.complete(turn("new") + prompt, 3)

    assert spliced.usage.moved_tokens and edited.usage.moved_tokens > 1000
    for reply in (swipe, from_disk):
        assert (reply.usage.moved_tokens, reply.usage.evaluated_tokens) == (0, 1)
        assert distance_from_cold(reply, cold) < NOISE


def test_a_hybrid_learns_where_its_chat_changes(family):
    engine, card = family("hybrid"), words("card", 500)

    *_, first, second = (
        engine.complete(card + words(lore, 60) + chat("a", 8)).usage for lore in "abc"
    )

    assert first.exact_tokens == 0 and 490 < second.exact_tokens <= 500


@pytest.mark.parametrize("name", ["window", "hybrid"])
def test_requests_at_once_and_a_small_budget_stay_exact(family, name):
    engine, cold = family(name, {"mode": "exact", "ram_mib": 0.7}, batch_size=96), family(name)
    for round_ in range(3):
        replies = [
            engine.submit(chat(speaker, 3) + chat((speaker, round_), 2), 150) for speaker in "abcd"
        ]
        engine.run()

        assert max(distance_from_cold(reply, cold) for reply in replies) < NOISE


@pytest.mark.parametrize("kind", ["sliding-window", "hybrid", "recurrent"])
def test_taking_tokens_back_costs_the_same_late_in_a_reply(rig, kind, monkeypatch):
    engine, cold, decoded = rig(kind), rig(kind), []
    decode = engine.context.decode
    monkeypatch.setattr(
        engine.context,
        "decode",
        lambda parts: decoded.extend(len(p.tokens) for p in parts) or decode(parts),
    )
    reply = engine.submit(chat("a", 2), forced=[*b"-ab" * 600], sampling={"banned_phrases": ["ab"]})
    reply.job.max_tokens = 500
    engine.run()

    assert reply.text == "-" * 499 + "a" and sum(decoded) < 200 + 500 * 24
    assert distance_from_cold(engine.complete([*chat("a", 2), *b"-" * 499], 2), cold) < NOISE


def test_a_model_that_fails_the_self_test_keeps_exact_reuse(rig, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    fit = rotations._fit
    monkeypatch.setattr(
        rotations, "_fit", lambda *keys: replace(found := fit(*keys), speeds=1.01 * found.speeds)
    )
    engine = rig("sliding-window", cache=SPLICE)

    *_, last = (
        engine.complete(prompt, 3)
        for prompt in (chat("a", 12), chat("a", 6) + turn("lore") + chat("a", 7, 6))
    )

    assert "exact reuse from checkpoints, as moved keys were off by" in caplog.text
    assert (last.usage.exact_tokens, last.usage.moved_tokens) == (600, 0)
    assert distance_from_cold(last, engine) < NOISE
