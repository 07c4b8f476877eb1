"""LoRA adapters in the engine. The reference is a model with the adapter added to its weights."""

import numpy as np
import pytest

from tapster.native.adapters import AdapterFile
from tests.support.rig import mean_kl
from tests.support.tiny_adapters import write_merged_model, write_tiny_adapter

RANDOM = np.random.default_rng(5)
CARD, LORE, CHAT, NEWS = (RANDOM.integers(32, 127, size).tolist() for size in (60, 40, 300, 40))
PROMPT, REPLY = CARD + CHAT, NEWS[:4]
SEEDS = {"a": 1, "b": 2}
CHOICES = [("a", 1.0), ("b", 1.0), ("b", 0.5)]
SAME, OTHER = 1e-3, 0.02


@pytest.fixture
def adapted(rig, tiny_model, tmp_path):
    def open_rig(kind="llama", **settings):
        for name, seed in SEEDS.items():
            if not (tmp_path / f"{name}.gguf").exists():
                write_tiny_adapter(tiny_model(kind), tmp_path / f"{name}.gguf", seed)
        files = tuple(AdapterFile(tmp_path / f"{name}.gguf", name, 0) for name in SEEDS)
        return rig(kind, adapters=files, **settings)

    return open_rig


@pytest.fixture
def cold(rig, tiny_model, tmp_path):
    def run(choice, prompt=PROMPT, kind="llama"):
        name, scale = choice
        merged = write_merged_model(
            tiny_model(kind), tmp_path / f"{name}{scale}.gguf", SEEDS[name], scale
        )
        with rig(merged, threads=1) as engine:
            return engine.complete(prompt, forced=REPLY).logprobs

    return run


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "hybrid", "recurrent"])
def test_a_then_b_then_half_of_b_each_equal_their_own_cold_run(adapted, cold, kind):
    engine = adapted(kind)
    first = [engine.complete(PROMPT, forced=REPLY, lora=[choice]) for choice in CHOICES]
    again = [engine.complete(PROMPT, forced=REPLY, lora=[choice]) for choice in CHOICES]

    assert [reply.usage.evaluated_tokens for reply in first + again] == [len(PROMPT)] * 3 + [1] * 3
    for number, choice in enumerate(CHOICES):
        reference = cold(choice, kind=kind)
        assert mean_kl(reference, first[number].logprobs) < SAME
        assert mean_kl(reference, again[number].logprobs) < SAME
        assert mean_kl(reference, first[number - 1].logprobs) > OTHER


def test_requests_that_arrive_together_keep_their_own_adapters(adapted, cold):
    engine = adapted()
    choices = [CHOICES[0], *CHOICES]
    replies = [engine.submit(PROMPT, forced=REPLY, lora=[choice]) for choice in choices]
    engine.scheduler.step()

    assert len(engine.scheduler.running) == 2
    engine.run()
    for choice, reply in zip(choices, replies, strict=True):
        assert mean_kl(cold(choice), reply.logprobs) < SAME


@pytest.mark.parametrize("kind", ["llama", "sliding-window"])
def test_a_spliced_chat_heals_under_its_own_adapter(adapted, cold, kind):
    engine, changed = adapted(kind, cache={"mode": "splice"}), CARD + LORE + CHAT + NEWS
    engine.complete(PROMPT, lora=[CHOICES[0]])
    spliced = engine.complete(changed, forced=REPLY, lora=[CHOICES[0]])
    engine.complete(NEWS, lora=[CHOICES[1]])
    engine.heal()
    healed = engine.complete(changed, forced=REPLY, lora=[CHOICES[0]])

    assert spliced.usage.moved_tokens > 150
    assert healed.usage.exact_tokens == len(changed) - 1
    assert mean_kl(cold(CHOICES[0], changed, kind), healed.logprobs) < SAME


def test_the_disk_keeps_adapters_apart_and_forgets_one_whose_file_changed(
    adapted, cold, tiny_model, tmp_path
):
    folder = tmp_path / "cache"
    with adapted(folder=folder) as engine:
        engine.complete(PROMPT, lora=[CHOICES[1]])
        engine.write_to_disk()
    with adapted(folder=folder) as engine:
        others = [engine.complete(PROMPT, lora=lora) for lora in ([], [CHOICES[0]], [CHOICES[2]])]
        own = engine.complete(PROMPT, forced=REPLY, lora=[CHOICES[1]])
    write_tiny_adapter(tiny_model(), tmp_path / "b.gguf", seed=9)
    retrained = adapted(folder=folder).complete(PROMPT, lora=[CHOICES[1]])

    assert [reply.usage.cached_tokens for reply in (*others, retrained)] == [0] * 4
    assert own.usage.evaluated_tokens == 1
    assert mean_kl(cold(CHOICES[1]), own.logprobs) < SAME
