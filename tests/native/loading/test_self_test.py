"""The start-up test of moved keys must tell a wrong rotation from a noisy one."""

from dataclasses import replace

import numpy as np
import pytest

from tapster.native.libllama.context import Context
from tapster.native.loading import reuse, self_test
from tests.support.chats import NOISE, distance_from_cold, with_lore
from tests.support.real_shapes import write_gpt_oss

pytestmark = pytest.mark.slow

YARN = {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 2048}
FAULTS = {
    "too fast": lambda r: replace(r, speeds=1.001 * r.speeds),
    "backwards": lambda r: replace(r, speeds=-r.speeds),
    "other pairs": lambda r: replace(r, pairs_halves=not r.pairs_halves),
}


@pytest.fixture(scope="module", params=range(3))
def gpt_oss(request, tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt-oss") / "model.gguf", request.param)


def test_gpt_oss_passes_with_room_to_spare(rig, gpt_oss, monkeypatch):
    monkeypatch.setattr(self_test, "_MARGIN", self_test._MARGIN / 5)

    assert rig(gpt_oss, threads=1).scheduler.policy._model_ban is None


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_wrong_rotation_fails_even_in_the_noisiest_layer(rig, gpt_oss, monkeypatch, fault):
    learn = reuse.learn_rotations

    def with_fault(*arguments):
        rotations = learn(*arguments)
        rotations[0][-1] = fault(rotations[0][-1])
        return rotations

    monkeypatch.setattr(reuse, "learn_rotations", with_fault)

    assert "moved keys were off by" in rig(gpt_oss, threads=1).scheduler.policy._model_ban


def test_one_layer_of_gpt_oss_splices_as_cold(rig, tmp_path):
    engine = rig(write_gpt_oss(tmp_path / "model.gguf", layers=1), cache={"mode": "splice"})
    engine.complete(with_lore(0))

    reply = engine.complete(with_lore(1), 3)

    # Its weights are quantised, so that rounding moves the logits further.
    assert reply.usage.moved_tokens > 1000 and distance_from_cold(reply, engine) < 20 * NOISE


@pytest.mark.parametrize(
    ("settings", "moves_in_pool"),
    [({}, True), (YARN, False), (YARN | {"rope_scale": 1.5}, False), (YARN | {"yarn_ext_factor": 0}, True)],
)  # fmt: skip
def test_llama_cpp_moves_the_cells_wherever_it_does_so_rightly(rig, settings, moves_in_pool):
    engine = rig(layers=1, cache={"mode": "splice"}, **settings)
    engine.complete(with_lore(0))

    reply = engine.complete(with_lore(1), 3)

    assert engine.cache.pool.moves_cells == moves_in_pool
    assert reply.usage.moved_tokens > 1000 and distance_from_cold(reply, engine) < NOISE


def test_a_back_end_that_shifts_wrongly_is_not_left_to(rig, monkeypatch):
    shift = Context.shift
    monkeypatch.setattr(
        Context, "shift", lambda self, seq, by: shift(self, seq, by + np.sign(by).item())
    )
    engine = rig(layers=1, cache={"mode": "splice"})
    engine.complete(with_lore(0))

    reply = engine.complete(with_lore(1), 3)

    assert reply.usage.moved_tokens > 1000 and distance_from_cold(reply, engine) < NOISE
