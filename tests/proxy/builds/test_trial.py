"""No build is used until it has computed rightly. These break real ones on purpose."""

import re
import shutil
import sys

import numpy as np
import pytest

from tapster.native.errors import StartupError
from tapster.native.libllama import devices
from tapster.native.settings import LibrarySpec, ModelSettings
from tapster.native.trial import devices as trial
from tapster.proxy.api import open_model
from tapster.proxy.builds import source
from tests.support.broken_builds import (
    BEST_SCORE,
    CRASH,
    DO_NOTHING,
    broken_copy,
    cpu_back_end,
    spoilt,
)
from tests.support.llama_source import llama_library
from tests.support.models import smol_model
from tests.support.release import packed, release_build
from tests.support.rpc import rpc_server

CRASHED, WRONG = "an instruction that this processor refused", "gave a wrong answer on the CPU"
FAULTS = pytest.mark.parametrize(
    ("code", "said"), [(CRASH, CRASHED), (DO_NOTHING, WRONG)], ids=["crash", "wrong"]
)
# Every model's attention needs it, and Windows' DLLs export it too.
ESSENTIAL = "ggml_cpu_fp32_to_fp16"
names_kernels = pytest.mark.skipif(
    sys.platform == "win32", reason="a DLL does not export its kernels"
)


def capital_of_france(**flags):
    with open_model(smol_model(), ctx_size=256, threads=1, **flags) as model:
        answer = model.create_completion("The capital of France is", max_tokens=1, temperature=0)
    return answer["choices"][0]["text"]


def test_rounding_passes_with_room_to_spare_and_any_one_lost_matrix_fails():
    model, logits = trial.trial_model(), trial.computed_logits(None, ModelSettings(threads=1))
    assert max(trial.errors_by_step(logits, model.logits(trial.TOKENS))) < trial.MOST_ERROR / 4

    quantised = [name for name in model.weights if re.search("attn_(?!norm)|_exps", name)]
    assert len(quantised) == 14
    for name in quantised:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(model.weights, name, np.zeros_like(model.weights[name]))
            batch, _, *singles = trial.errors_by_step(logits, model.logits(trial.TOKENS))
        assert min(batch, max(singles)) > 1.5 * trial.MOST_ERROR, name


@FAULTS
def test_a_named_build_that_fails_is_passed_over_and_the_next_serves(
    setup, tmp_path, caplog, code, said
):
    good = llama_library().folder
    broken = broken_copy(good, tmp_path / "own", **{ESSENTIAL: code})
    setup.offer("cpu", packed(good))

    assert capital_of_france(llama_dir=broken, llama_mirror=setup.mirror.url) == " Paris"
    assert re.search(f"cannot use the build that --llama-dir names.*{said}", caplog.text)


@pytest.mark.slow
@names_kernels
@pytest.mark.parametrize(
    ("function", "code", "said"),
    [
        ("ggml_gemm_q4_0_8x8_q8_0", CRASH, CRASHED),
        ("ggml_gemm_q4_K_8x8_q8_K", DO_NOTHING, f"{WRONG}, in a batch"),
        ("ggml_gemv_q4_K_8x8_q8_K", DO_NOTHING, WRONG),
    ],
    ids=["crash", "batch", "single"],
)
def test_a_fault_in_repacked_weights_is_got_round_without_repacking(
    setup, tmp_path, caplog, function, code, said
):
    setup.offer(
        "cpu", packed(broken_copy(release_build(), tmp_path / "broken", **{function: code}))
    )

    assert setup.start() == LibrarySpec(setup.folder / "cpu", repacks=False)
    assert re.search(f"{said}.*without repacking", caplog.text) and len(setup.mirror.requests) == 1
    caplog.clear()
    assert not setup.start(repack=False).repacks and "has a fault" not in caplog.text


@pytest.mark.slow
@FAULTS
def test_a_faulty_variant_gives_way_to_the_next_best(setup, tmp_path, caplog, code, said):
    build, sound = (
        shutil.copytree(release_build(), tmp_path / "own", symlinks=True),
        cpu_back_end(release_build()),
    )
    plain = cpu_back_end(build)
    plain.with_stem(f"{plain.stem}-new").write_bytes(
        spoilt(sound, ggml_backend_score=BEST_SCORE, **{ESSENTIAL: code})
    )
    plain.rename(plain.with_stem(f"{plain.stem}-old"))

    assert setup.start(llama_dir=build) == LibrarySpec(build, cpu_variant="old")
    assert re.search(f"{said}.*its old variant", caplog.text)
    assert capital_of_france(llama_dir=build, llama_mirror=setup.mirror.url) == " Paris"


def test_a_broken_build_of_an_earlier_version_is_compiled_again_once(
    setup, tmp_path, monkeypatch, caplog
):
    good, compiles = llama_library().folder, []
    broken_copy(good, setup.folder / "compiled", **{ESSENTIAL: CRASH})
    monkeypatch.setattr(source, "compile_in", lambda *_: compiles.append(1) or good)

    assert setup.start() == setup.start() == LibrarySpec(setup.folder / "compiled")
    assert "damaged or outdated" in caplog.text and compiles == [1]


@pytest.mark.slow
def test_a_build_that_fails_as_it_was_made_is_not_made_again_and_the_error_says_why(
    setup, tmp_path
):
    setup.offer(
        "cpu",
        packed(broken_copy(llama_library().folder, tmp_path / "b", **{ESSENTIAL: DO_NOTHING})),
    )

    for _ in range(2):
        with pytest.raises(StartupError, match=f"The cpu build: A short test {WRONG}") as caught:
            setup.start()
    assert len(setup.mirror.requests) == 1 and "--ctx-size" not in str(caught.value)


@pytest.mark.slow
def test_a_download_that_has_lost_a_file_is_fetched_again(setup):
    setup.offer("cpu", packed(llama_library().folder))
    cpu_back_end(setup.find()).unlink()

    assert setup.start() == LibrarySpec(setup.folder / "cpu") and len(setup.mirror.requests) == 2


@pytest.mark.slow
def test_with_no_other_build_one_whose_gpu_fails_runs_on_the_cpu(setup):
    setup.offer("vulkan", packed(llama_library().folder))

    assert setup.start() == LibrarySpec(setup.folder / "vulkan", uses_gpus=False)
    assert capital_of_france(llama_mirror=setup.mirror.url) == " Paris"


def test_a_gpu_that_is_named_wrongly_costs_no_other_download(setup):
    setup.offer("cpu", b"never asked for")

    with pytest.raises(StartupError, match="--device names CUDA7"):
        setup.start(llama_dir=llama_library().folder, device="CUDA7")
    assert setup.mirror.requests == []


def test_a_device_other_than_the_cpu_is_tried_with_its_own_kernels(rig, tmp_path):
    broken = broken_copy(llama_library().folder, tmp_path / "b", **{ESSENTIAL: DO_NOTHING})

    with rpc_server() as sound, rpc_server(broken) as faulty:
        trial.try_device(devices.connect(sound)[0], ModelSettings(threads=1))
        with pytest.raises(StartupError, match=f"wrong answer on RPC.*{faulty}"):
            rig(rpc_servers=faulty)
