import logging

import gguf
import psutil
import pytest

from tapster.native.errors import StartupError
from tapster.native.libllama import devices
from tapster.native.loading import hardware
from tests.support.chats import NOISE, chat, distance_from_cold
from tests.support.tiny_models import add_byte_vocabulary, write_split_model, write_tiny_model


def test_start_up_reports_layers_memory_and_an_unused_gpu(rig, caplog, monkeypatch):
    monkeypatch.setattr(hardware, "installed_gpu", lambda: "an NVIDIA GPU")
    monkeypatch.setattr(devices, "local_gpus", list)
    caplog.set_level(logging.INFO)

    rig(ctx_size=None)

    assert "has an NVIDIA GPU, but this build of llama.cpp cannot use it" in caplog.text
    assert "Layers on the GPU: 0 of 3." in caplog.text and "Threads: 1." in caplog.text
    assert "Context: 8192 tokens" in caplog.text
    assert "RAM: model 1.0 MiB, KV 4.1 MiB" in caplog.text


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


@pytest.mark.parametrize(
    ("architecture", "said"),
    [
        ("clip", "is a vision projector .* the model's own GGUF"),
        ("llama9", "architecture 'llama9'.*update Tapster"),
        ("eagle3", "is a draft head"),
    ],
)
def test_a_file_that_is_no_model_gets_its_own_remedy(rig, tmp_path, architecture, said):
    writer = gguf.GGUFWriter(tmp_path / "other.gguf", architecture)
    add_byte_vocabulary(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    with pytest.raises(StartupError, match=said) as caught:
        rig(tmp_path / "other.gguf")
    assert "download it again" not in str(caught.value)


def test_mmap_can_be_switched_off(rig, tmp_path):
    mapped, copied = (write_tiny_model("llama", tmp_path / f"{name}.gguf") for name in "ab")

    rig(mapped, mlock=True), rig(copied, mmap=False)

    paths = {mapping.path for mapping in psutil.Process().memory_maps()}
    assert str(mapped) in paths and str(copied) not in paths
