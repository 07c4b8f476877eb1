"""What the cache does where evaluating is cheap, and copies or steps are dear."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.engine.pace import idle_slice
from tapster.native.meters import Meter, Price
from tests.support.chats import GPU_PRICES, NOISE, chat, distance_from_cold, line, turn, with_lore
from tests.support.tiny_models import SLIDING_WINDOW

SPLICE = {"mode": "splice"}
# Each step of 32 tokens or more sends the GPU all experts.
UPLOADS = {"step": Price(1.0, 0.0005)}


def watch(engine, monkeypatch, name):
    """Collects the sizes of what the context saves, or of its steps."""
    sizes, meter = [], getattr(engine.context.meters, name)
    monkeypatch.setattr(meter, "record", lambda units, _: sizes.append(units))
    return sizes


@given(
    call=st.sampled_from([0, 0.03, 1, 4]),
    unit=st.floats(1e-4, 0.1),
    depths=st.lists(st.floats(1, 2), min_size=6, max_size=6),
)
def test_a_meter_learns_a_steps_price_despite_depth_and_a_slow_first_call(call, unit, depths):
    meter = Meter()
    meter.record(512, 1000)
    for tokens, depth in zip([512, 40] * 3, depths, strict=True):
        meter.record(tokens, call + tokens * unit * depth)

    assert call + 512 * unit <= meter.price.of(512) * 1.001 <= 1.002 * (call + 1024 * unit)
    assert 0.8 * call - 200 * unit <= meter.price.call <= call + 1e-9


def test_a_first_prompt_waits_for_no_copy_and_a_splice_for_one_window(rig, monkeypatch):
    engine = rig("per-layer-heads", cache=SPLICE)
    engine.set_prices(**GPU_PRICES)
    saved, sizes = watch(engine, monkeypatch, "save"), engine.cache.pool.sizes

    engine.complete(with_lore(0), 30)
    assert not saved
    usage = engine.complete(with_lore(1)).usage

    assert usage.moved_tokens > 1100
    head = 250 * (sizes.full + sizes.windowed)
    assert sizes.of_run(1100) < sum(saved) < sizes.of_run(1400) + head


def test_where_copies_are_cheap_every_window_is_kept(rig):
    engine = rig("per-layer-heads")
    engine.complete(chat("a", 18))

    assert engine.complete(chat("a", 9) + turn("edit")).usage.exact_tokens > 900


def test_a_growing_chat_goes_back_within_the_pool_and_copies_nothing(rig, monkeypatch):
    engine, cold = rig("per-layer-heads", parallel=1), rig("per-layer-heads")
    engine.set_prices(**GPU_PRICES)
    copied = [watch(engine, monkeypatch, name) for name in ("save", "restore")]
    engine.complete(chat("a", 15), 2 * SLIDING_WINDOW)

    swipe, sent = engine.complete(chat("a", 15), 50), engine.complete(chat("a", 16), 3)

    assert copied == [[], []]
    assert (swipe.usage.evaluated_tokens, sent.usage.evaluated_tokens) == (1, 100)
    assert distance_from_cold(sent, cold) < NOISE


def test_a_swipe_is_warm_after_a_side_request_has_taken_the_pool(rig):
    engine = rig("per-layer-heads", parallel=1)
    engine.set_prices(**GPU_PRICES)
    engine.complete(chat("a", 15), 2 * SLIDING_WINDOW)
    engine.complete(chat("side", 2))

    swipe = engine.complete(chat("a", 15), 3)

    assert swipe.usage.evaluated_tokens == 1
    assert distance_from_cold(swipe, rig("per-layer-heads")) < NOISE


@pytest.mark.parametrize("slow", ["restore", "turn"])
def test_it_evaluates_what_is_slower_to_move(rig, slow):
    engine = rig("per-layer-heads", cache=SPLICE)
    engine.set_prices(**GPU_PRICES | {slow: Price(unit=1e-5)})
    engine.complete(with_lore(0))

    usage = engine.complete(with_lore(1)).usage

    assert usage.moved_tokens == 0 and "no wait" in usage.no_splice_reason


@pytest.mark.parametrize(("byte_seconds", "evaluated"), [(1e-9, 1), (1e-5, 1200)])
def test_it_evaluates_what_is_slower_to_read(rig, tmp_path, byte_seconds, evaluated):
    with rig("per-layer-heads", folder=tmp_path) as first:
        first.complete(chat("a", 12))
        first.write_to_disk()
    engine = rig("per-layer-heads", folder=tmp_path)
    engine.set_prices(**GPU_PRICES, read=Price(unit=byte_seconds))

    reply = engine.complete(chat("a", 12), 3)

    assert reply.usage.evaluated_tokens == evaluated
    assert distance_from_cold(reply, rig("per-layer-heads")) < NOISE


def test_where_a_step_is_dear_a_splice_takes_few(rig, monkeypatch):
    def steps(prices):
        engine = rig(layers=1, cache=SPLICE, ctx_size=4096)
        engine.set_prices(**prices)
        short = [line(("short", number), 70) for number in range(4)]
        engine.complete([token for text in short for token in text] + chat("a", 16))
        taken = watch(engine, monkeypatch, "step")
        mixed = [token for text in short for token in line(text, 40) + text]
        reply = engine.complete(mixed + line("last", 40) + chat("a", 16), 3)
        assert reply.usage.moved_tokens > 1500 and distance_from_cold(reply, engine) < NOISE
        return sum(size < 512 for size in taken)

    assert (steps(GPU_PRICES), steps(UPLOADS)) == (6, 2)


@pytest.mark.parametrize(("prices", "most_steps"), [({"step": Price(unit=0.1)}, 18), (UPLOADS, 4)])
def test_checkpoints_are_as_many_as_cost_little(rig, monkeypatch, prices, most_steps):
    engine = rig("hybrid")
    engine.set_prices(**prices)
    taken = watch(engine, monkeypatch, "step")

    engine.complete(chat("a", 18), 5)

    assert math.ceil(1800 / 512) <= len(taken) <= most_steps
    assert (len(taken) > 10) == (prices is not UPLOADS)
    assert engine.complete(chat("a", 18)).usage.evaluated_tokens == 1


@pytest.mark.parametrize(
    ("step", "tokens"), [(Price(unit=0.01), 64), (Price(0.02, 0.0004), 192), (UPLOADS["step"], 512)]
)
def test_idle_slices_are_short_unless_that_wastes_them(rig, step, tokens):
    engine = rig()
    engine.set_prices(step=step)
    engine.context.meters.step.largest = 512

    assert idle_slice(engine.cache.pool) == tokens
