"""What llama.cpp measures, against what it then allocates. RPC servers stand in for GPUs."""

import re
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from tapster.cli.main import main
from tapster.native.libllama import breakdown, devices
from tapster.native.loading import hardware
from tapster.native.loading.fitting import Fitter, open_outline
from tapster.native.memory import MIB
from tapster.native.settings import EngineSpec, ModelSettings
from tests.support.apis import ask
from tests.support.hollow_models import write_gemma4_26b
from tests.support.llama_source import llama_library
from tests.support.real_shapes import real_shape
from tests.support.rpc import rpc_server
from tests.support.server import tapster
from tests.support.tiny_models import KINDS

pytestmark = pytest.mark.slow

LAYERS = 6
SIZES = r"model ([\d.]+) MiB, KV ([\d.]+) MiB, compute ([\d.]+) MiB"


@pytest.fixture(scope="module")
def gpus():
    with rpc_server() as first, rpc_server() as second:
        yield first, second


def dry_run(capsys, tmp_path, model, *flags):
    assert main(list(map(str, [model, "--dry-run", "--data-dir", tmp_path, *flags]))) == 0
    return capsys.readouterr().out


def sizes_in(text):
    return [float(size) for line in re.findall(SIZES, text) for size in line]


@pytest.mark.parametrize("kind", KINDS)
def test_a_dry_run_agrees_with_what_is_allocated(tiny_model, gpus, capsys, tmp_path, kind):
    model, shared = tiny_model(kind, LAYERS), ("-c", 4096, "-t", 1, "--fit-target", 0)
    weights, kv, compute, *_ = sizes_in(
        dry_run(capsys, tmp_path, model, *shared, "--gpu-memory", 999)
    )
    # Two of these hold the buffers, but only a part of the model.
    memory = round(compute + 0.3 * weights + (0.6 if kind == "experts" else 0.3) * kv, 2)
    shared += ("--gpu-memory", f"{memory},{memory}")
    foretold = dry_run(capsys, tmp_path, model, *shared)

    with tapster(tmp_path, model, *shared, "--rpc", ",".join(gpus)) as server:
        assert ask(server, "text", "Hi", max_tokens=2, ignore_eos=True).timings["predicted_n"] == 2

    summary = re.search(r"Layers on the GPU: (\d) of 7.*", foretold)
    assert summary[0] in server.log
    assert re.findall(r"\d layers, model", foretold) == re.findall(r"\d layers, model", server.log)
    assert "stay in RAM" in summary[0] if kind == "experts" else 0 < int(summary[1]) < 7
    # Sizes are printed to a tenth of a MiB.
    assert sizes_in(server.log) == pytest.approx(sizes_in(foretold), rel=0.05, abs=0.11)
    assert len(sizes_in(foretold)) == 9 and sum(sizes_in(server.log)[:3]) <= memory + 0.15


def test_gemma_4_is_measured_by_its_window_and_its_heads(capsys, tmp_path):
    model = write_gemma4_26b(tmp_path / "hollow.gguf")

    short, grown, small = (
        dry_run(capsys, tmp_path, model, *flags, "-cram", 0)
        for flags in (
            ("--gpu-memory", 24_000, "-c", 8192),
            ("--gpu-memory", 24_000),
            ("--gpu-memory", 8000),
        )
    )

    assert all("Layers on the GPU: 31 of 31." in text for text in (short, grown, small))
    assert [round(sizes_in(text)[1] / 1024, 1) for text in (short, grown)] == [1.2, 6.1]
    assert "Context: 262144" in grown and "stay in RAM" not in grown
    assert "Context: 8192" in small and "stay in RAM" in small
    assert 8000 - 1024 - 410 < sum(sizes_in(small)[:3]) <= 8000 - 1024


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-ngl", 3], ["3 of 7."]),
        (["-ts", "5,2"], ["5 layers, model", "2 layers, model"]),
        (["--cpu-moe"], ["7 of 7. The experts of 6 layers stay in RAM."]),
        (["-ncmoe", 2], ["7 of 7. The experts of 2 layers stay in RAM."]),
        (["-ot", r"blk\.[0-3]\..*exps=CPU"], ["7 of 7.\n", "RAM: model 6.1 MiB"]),
    ],
)
def test_the_users_own_placement_is_followed(tiny_model, capsys, tmp_path, flags, said):
    printed = dry_run(
        capsys, tmp_path, tiny_model("experts", LAYERS), "--gpu-memory", "9000,9000", *flags
    )

    assert all(text in printed for text in said), printed


def test_gemma_4_31b_fits_a_card_of_24_gb_whole(capsys, tmp_path):
    printed = dry_run(capsys, tmp_path, real_shape("gemma-31b"), "--gpu-memory", 23_000)

    assert "61 of 61" in printed and "Requests at once: 1." in printed
    assert int(re.search(r"Context: (\d+)", printed)[1]) >= 16_384


def test_all_layers_are_made_to_fit_by_their_experts_or_get_a_warning(capsys, tmp_path):
    sparse, dense = (
        dry_run(capsys, tmp_path, real_shape(name), "--gpu-memory", 11_000, "-ngl", 99)
        for name in ("qwen-30b-a3b", "gemma-31b")
    )

    assert "49 of 49. The experts of" in sparse and sum(sizes_in(sparse)[:3]) < 11_000 - 900
    assert "more than is free" in dense and "more than is free" not in sparse


@contextmanager
def fitter_for(name, **gpu):
    spec = EngineSpec(real_shape(name), name, ModelSettings(), llama_library())
    with rpc_server() as address, closing(open_outline(spec)) as outline:
        yield Fitter(spec, outline, [replace(devices.connect(address)[0], **gpu)])


@pytest.mark.parametrize("name", ["nemo-12b", "qwen-30b-a3b"])
def test_what_is_placed_unmeasured_still_fits(name, monkeypatch):
    def unmeasurable():
        raise breakdown.Unmeasurable("it is another build")

    with fitter_for(name, free_bytes=7000 * MIB) as fitter:
        with monkeypatch.context() as patched:
            patched.setattr(breakdown, "_function", unmeasurable)
            placement = fitter.place()

        assert 4000 < fitter.measure(placement).gpus[0].total / MIB < 7000 - 1024


def test_after_a_failed_load_experts_leave_before_layers():
    with fitter_for("qwen-30b-a3b", free_bytes=11_000 * MIB) as fitter:
        first = fitter.place()
        second = fitter.smaller(first)

    assert second.layers == first.layers == (49,) and second.cpu_experts > first.cpu_experts


def test_a_mac_of_16_gb_holds_the_model_and_the_cached_chats(monkeypatch):
    monkeypatch.setattr(hardware, "free_ram", lambda: 12_500 * MIB)
    monkeypatch.setattr(hardware, "default_ram_budget", lambda: 4096 * MIB)
    with fitter_for("nemo-12b", free_bytes=10_900 * MIB, is_integrated=True) as fitter:
        placement = fitter.place()
        fit = fitter.describe(placement, fitter.measure(placement))

    assert (placement.layers, placement.context) == ((41,), 8192)
    assert 11_000 < (fit.use.gpus[0].total + fit.use.ram.total + fit.cache_ram) / MIB < 11_500


def test_two_gpus_get_batches_that_they_can_overlap_and_layers_in_place_of_rows(rig, caplog):
    with (
        rpc_server() as first,
        rpc_server() as second,
        rig(rpc_servers=f"{first},{second}", split_mode="row") as engine,
    ):
        reply = engine.complete("Hi", 2)

    assert (engine.context.batch_size, engine.context.step_size) == (2048, 512)
    assert len(reply.tokens) == 2 and "cannot split rows on RPC" in caplog.text


def test_one_gpu_of_several_can_be_chosen(tiny_model, gpus, capsys, tmp_path):
    for flags in (["-sm", "none", "-mg", 1], ["--device", "rpc1"]):
        printed = dry_run(capsys, tmp_path, tiny_model(), "--rpc", ",".join(gpus), *flags)
        assert gpus[1] in printed and gpus[0] not in printed

    assert main([str(tiny_model()), "--dry-run", "--rpc", gpus[0], "--device", "CUDA7"]) == 1
    assert "--device names CUDA7, but llama.cpp sees RPC0" in capsys.readouterr().err


def test_a_model_spread_over_gpus_and_ram_splices_and_answers_as_on_the_cpu(
    tiny_model, gpus, tmp_path
):
    story = " ".join(str(number * 7919) for number in range(90))

    def spliced(*flags):
        with tapster(
            tmp_path,
            tiny_model("experts", LAYERS),
            "-t",
            1,
            "--cache-mode",
            "splice",
            "--cache-disk",
            0,
            "--no-heal",
            *flags,
        ) as server:
            server.post("/completion", prompt=f"Card. {story}", n_predict=1)
            answer = server.post(
                "/completion", prompt=f"Lore! Card. {story}", n_predict=1, n_probs=5
            )
        assert answer["timings"]["cache_moved_n"] > 350
        return {
            top["id"]: top["logprob"]
            for top in answer["completion_probabilities"][0]["top_logprobs"]
        }

    assert spliced("--rpc", ",".join(gpus), "-ngl", 5, "-ncmoe", 4) == pytest.approx(
        spliced("--device", "none"), abs=0.02
    )
