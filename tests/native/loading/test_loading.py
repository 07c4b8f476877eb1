import logging

import pytest

from tapster.native.errors import StartupError
from tapster.native.loading import hardware
from tapster.native.loading.hardware import MIB, Footprint, layers_that_fit
from tests.support.chats import NOISE, chat, distance_from_cold
from tests.support.tiny_models import write_split_model

# Mistral Nemo at Q4_K_M with 16k of context.
NEMO = Footprint(layers=40, weight_bytes=7130 * MIB, kv_bytes=2560 * MIB)


@pytest.mark.parametrize(
    ("free_mib", "layers"),
    [([], 0), ([900], 0), ([7500], 27), ([24000], 41), ([4000, 4000], 25)],
)
def test_as_many_layers_as_fit_go_on_the_gpu(free_mib, layers):
    assert layers_that_fit(NEMO, [free * MIB for free in free_mib]) == layers


def test_start_up_reports_layers_memory_and_an_unused_gpu(rig, caplog, monkeypatch):
    monkeypatch.setattr(hardware, "installed_gpu", lambda: "an NVIDIA GPU")
    monkeypatch.setattr("tapster.native.libllama.library.built_for_gpu", lambda: False)
    caplog.set_level(logging.INFO)

    rig(ctx_size=None)

    assert "has an NVIDIA GPU, but llama.cpp was built for the CPU only" in caplog.text
    assert " of 3. Threads: 1" in caplog.text
    assert "Context: 8192 tokens" in caplog.text
    assert "KV in RAM 4 MiB" in caplog.text or "KV in CUDA0" in caplog.text


def test_a_split_model_answers_as_the_whole_one(rig, tmp_path):
    reply = rig(write_split_model(tmp_path)).complete(chat("a", 2), 5)

    assert distance_from_cold(reply, rig()) < NOISE


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_freq_base": 500},
        {"rope_scale": 4, "rope_scaling": "linear"},
        {"rope_freq_scale": 0.25, "rope_scaling": "yarn", "yarn_orig_ctx": 512},
        {"cache_type_k": "q4_0"},
        {"cache_type_v": "q4_0"},
    ],
)
def test_a_setting_reaches_llama_cpp(rig, settings):
    assert distance_from_cold(rig(**settings).complete(chat("a", 3), 3), rig()) > 5 * NOISE


def test_what_cannot_load_is_named_with_its_cause(rig, tiny_model, tmp_path):
    short = tmp_path / "short.gguf"
    short.write_bytes(tiny_model().read_bytes()[:200_000])

    with pytest.raises(StartupError, match=r"short\.gguf did not load: .*download it again"):
        rig(short)
    with pytest.raises(StartupError, match="requires flash_attn"):
        rig(cache_type_v="q8_0", flash_attn="off")
    with pytest.raises(StartupError, match="no position past 8192"):
        rig("absolute", ctx_size=9000)
