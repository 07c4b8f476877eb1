"""Command lines and launcher files of llama-server and KoboldCpp."""

import json
import re
import shlex

import pytest

from tapster.cli.flags import read_flags
from tapster.cli.main import main
from tapster.cli.other_servers.tables import OTHER_FLAGS
from tapster.native.errors import StartupError
from tapster.proxy.config import load_config
from tests.support.llama_source import llama_source
from tests.support.server import tapster
from tests.support.tiny_models import EXPERTS

# Every key of a launcher file, most of them at the values that its window starts with.from tests.support.server import tapster

KCPPS = {
    "model": [], "model_param": "story.gguf", "port": 5001, "port_param": 5001, "host": "", "launch": True,
    "config": None, "threads": 7, "usecuda": ["normal", "0", "mmq"], "usevulkan": None, "useclblast": None,
    "usecpu": False, "contextsize": 16384, "gpulayers": -1, "tensor_split": None, "ropeconfig": [0.0, 10000.0],
    "blasbatchsize": 256, "blasthreads": None, "lora": None, "loramult": 1.0, "noshift": False, "nommap": False,
    "usemlock": True, "debugmode": 0, "onready": "", "benchmark": None, "prompt": "", "promptlimit": 100,
    "multiuser": 1, "ssl": None, "mmproj": None, "password": None, "chatcompletionsadapter": "AutoGuess",
    "flashattention": True, "quantkv": 1, "moeexperts": -1, "moecpu": 0, "maingpu": -1, "overridekv": "",
    "defaultgenamt": 768, "hordekey": "", "sdmodel": "", "istemplate": False, "newinthisversion": 3,
}  # fmt: skip


def started(*words):
    """The settings that differ from a start with no flags."""
    flags = read_flags(
        [
            word
            for part in words
            for word in (shlex.split(part) if isinstance(part, str) else [str(part)])
        ]
    )
    environment = flags.pop("environment", {})
    config = load_config(flags.pop("config", None), flags)
    top = config.model_dump(exclude_defaults=True, exclude={"data_dir", "models", "cache"})
    return (
        top
        | config.models[0].model_dump(exclude_defaults=True)
        | config.cache.model_dump(exclude_defaults=True)
        | environment
    )


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("-hf ggml-org/gpt-oss-20b-GGUF -c 0 --jinja -ub 2048 -b 2048 -fa --n-cpu-moe 12",
         {"model": "ggml-org/gpt-oss-20b-GGUF", "batch_size": 2048, "ubatch_size": 2048, "flash_attn": "on", "n_cpu_moe": 12}),
        ("-hf a/b:Q8_0 -hff big/b-Q4_0.gguf -hft secret -fa 0 -np -1 -t -1 --cpu-moe",
         {"model": "a/b:big/b-Q4_0.gguf", "HF_TOKEN": "secret", "flash_attn": "off", "cpu_moe": True}),
        ("-m m.gguf -ngl 99 -ts 3/1 -sm row --main-gpu 1 --mlock --no-mmap",
         {"model": "m.gguf", "gpu_layers": 99, "tensor_split": (3, 1), "split_mode": "row", "main_gpu": 1, "mlock": True, "mmap": False}),
        (r"-ot 'blk\.[0-9]{1,2}\.ffn_up=CUDA0,attn=CUDA1' -ot exps=CPU -lm mlock -fit off",
         {"override_tensor": (r"blk\.[0-9]{1,2}\.ffn_up=CUDA0", "attn=CUDA1", "exps=CPU"), "mlock": True, "mmap": False, "gpu_layers": "all"}),
        ("--temp 0.6 --top-k 20 -s -1 --repeat-penalty 1.05 -l 7-inf -l 8+1 --chat-template llama3",
         {"chat_format": "llama-3", "defaults": {"temperature": "0.6", "top_k": "20", "seed": "-1", "repeat_penalty": "1.05", "repeat_last_n": 64, "logit_bias": [[7, False], [8, 1]]}}),
        ("--dry-multiplier 0.8 --dry-penalty-last-n 0", {"defaults": {"dry_multiplier": 0, "dry_penalty_last_n": "0"}}),
        ("m.gguf 5002 --contextsize 16384 --gpulayers -1 --quantkv 2 --flashattention --blasbatchsize 1024",
         {"model": "m.gguf", "port": 5002, "ctx_size": 16384, "cache_type_k": "q4_0", "cache_type_v": "q4_0", "flash_attn": "on", "batch_size": 1024, "ubatch_size": 1024}),
        ("--quantkv 1 --noflashattention --parallelrequests 2", {"cache_type_k": "q8_0", "flash_attn": "off", "parallel": 2}),
        ("--usecuda lowvram 1 --moecpu --gpulayers 30 --model m.gguf",
         {"model": "m.gguf", "kv_offload": False, "split_mode": "none", "main_gpu": 1, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "cpu_moe": True, "gpu_layers": 30}),
        ("--usecublas 1 --tensor_split 7 3 --moecpu 9 --password 123",
         {"main_gpu": 1, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "tensor_split": (7, 3), "n_cpu_moe": 9, "api_key": "123"}),
        ("--usevulkan 1 --ropeconfig 0.5 32000", {"llama_build": "vulkan", "device": ("Vulkan1",), "rope_freq_scale": 0.5, "rope_freq_base": 32000}),
        ("--threads 3 'https://huggingface.co/a/b/resolve/main/b%20c.gguf?download=true' --usecpu",
         {"threads": 3, "model": "a/b:b c.gguf", "llama_build": "cpu", "device": ("none",)}),
    ],
)  # fmt: skip
def test_a_command_line_means_what_it_did(line, meant):
    assert started(line) == meant


def test_flags_with_no_effect_share_one_notice_that_repeats_no_value(caplog):
    assert (
        started(
            "--jinja --cache-reuse 256 --hordekey secret --multiuser --reasoning-effort default"
        )
        == {}
    )

    assert caplog.messages == [
        "These have no effect in Tapster: --jinja, --cache-reuse, --hordekey, --multiuser."
    ]


@pytest.mark.parametrize(
    "line",
    [
        "--control-vector a.gguf",
        "--grammar x",
        "--chat-template phi9",
    ],
)
def test_a_flag_whose_loss_would_change_answers_or_safety_stops_the_start(line, capsys):
    assert main([*line.split(), "--dry-run", "absent.gguf"]) == 1

    assert line.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--contextsiz 4", "nearest is --contextsize"),
        ("--gpu_layers=4", "nearest is --gpulayers"),
        ("My Model.gguf", "into quotes"),
    ],
)
def test_an_unknown_word_gets_the_nearest_flag(line, said, capsys):
    with pytest.raises(SystemExit):
        main(line.split())

    assert said in capsys.readouterr().err


def test_every_flag_of_the_pinned_llama_server_is_known(capsys):
    known = set(OTHER_FLAGS)
    with pytest.raises(SystemExit):
        main(["--help"])
    known |= set(capsys.readouterr().out.replace(",", " ").split())
    theirs = set()
    for option in (llama_source() / "common/arg.cpp").read_text().split("add_opt(common_arg(")[1:]:
        only = re.search(r"set_examples\(([^)]*)\)", option)
        if re.search("SERVER|COMMON|mmproj", only[1] if only else "COMMON") and not re.search(
            r"set_excludes\([^)]*SERVER", option
        ):
            names = re.match(r"(?:\s*//.*)*(?:\s*\{[^}]*\},)+", option)[0]
            theirs |= set(re.findall(r'"(-[^"]+)"', names))

    assert len(theirs) > 350 and theirs <= known


def test_a_launcher_file_starts_the_users_model_under_what_is_typed(tmp_path, caplog):
    (tmp_path / "story.gguf").touch()
    clean, typed = tmp_path / "a.kcpps", tmp_path / "b.KCPPS"
    clean.write_text(json.dumps(KCPPS))
    as_text = {
        key.upper(): value if isinstance(value, list | None) else f" {value}"
        for key, value in KCPPS.items()
    }
    typed.write_text(json.dumps(as_text, indent=1), encoding="utf-8-sig", newline="\r\n")

    assert started(clean) == started("--config", typed) == {
        "model": str(tmp_path / "story.gguf"), "threads": 7, "ctx_size": 16384, "batch_size": 256, "ubatch_size": 256,
        "mlock": True, "flash_attn": "on", "cache_type_k": "q8_0", "cache_type_v": "q8_0", "split_mode": "none", "launch": True,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "defaults": {"max_tokens": "768"},
    }  # fmt: skip
    assert set(caplog.messages) == {"These have no effect in Tapster: --newinthisversion."}
    assert (
        started(clean, "-c 4096 --gpulayers 0 -m b.gguf").items()
        >= {"ctx_size": 4096, "gpu_layers": 0, "model": "b.gguf"}.items()
    )


def test_a_launcher_files_whole_numbers_may_have_a_point(tmp_path):
    (tmp_path / "a.kcpps").write_text(json.dumps(KCPPS | {"quantkv": 1.0, "contextsize": 8192.0}))

    assert (
        started(tmp_path / "a.kcpps").items() >= {"cache_type_k": "q8_0", "ctx_size": 8192}.items()
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (json.dumps(KCPPS | {"model_param": ""}), "names no model"),
        (json.dumps(KCPPS | {"overridekv": "a=int:x"}), "'x' is no int"),
        (json.dumps(KCPPS | {"gpulayers": "many"}), "--gpulayers"),
        ("[1]", "not a usable KoboldCpp file"),
    ],
)
def test_a_launcher_file_never_falls_back_on_the_starter(tmp_path, text, said):
    (tmp_path / "a.kcpps").write_text(text)

    with pytest.raises(StartupError, match=said):
        started(tmp_path / "a.kcpps")
    with pytest.raises(StartupError, match="only the tapster command reads"):
        load_config(tmp_path / "a.kcpps", {})


def test_their_flags_reach_a_running_model(tiny_model, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    (tmp_path / "a.kcpps").write_text(
        json.dumps(KCPPS | {"model_param": str(tiny_model()), "threads": 1, "contextsize": 1024})
    )
    flags = ("--temp", 0.3, "-n", 5, "--ignore-eos", "--chat-template-file", tmp_path / "t.jinja")

    with tapster(tmp_path, tmp_path / "a.kcpps", *flags) as server:
        plain, own = (
            server.post("/completion", prompt="Hi", **more) for more in ({}, {"temperature": 1.5})
        )
        prompt = server.post("/apply-template", messages=[{"role": "user", "content": "Hi"}])[
            "prompt"
        ]

    assert [answer["generation_settings"]["temperature"] for answer in (plain, own)] == [0.3, 1.5]
    assert (plain["tokens_predicted"], prompt) == (5, "[Hi]")
    assert "context of 1024" in server.log


def test_a_launcher_file_sets_how_many_experts_are_used(tmp_path, tiny_model):
    def first_probabilities(experts):
        file = tmp_path / f"{experts}.kcpps"
        file.write_text(
            json.dumps({"model_param": str(tiny_model("experts")), "moeexperts": experts})
        )
        with tapster(tmp_path / f"data{experts}", file, "-t", 1, "-c", 512) as server:
            return server.post("/completion", prompt="Hi", n_predict=1, n_probs=3, temperature=0)["completion_probabilities"]  # fmt: skip

    assert first_probabilities(-1) == first_probabilities(EXPERTS // 2) != first_probabilities(1)
