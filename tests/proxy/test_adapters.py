"""LoRA adapters as users name them: in flags, files, requests and characters."""

import json

import pytest

from tapster.cli.flags import read_flags
from tapster.native.errors import StartupError
from tapster.proxy.api import open_model
from tapster.proxy.config import load_config
from tests.support.server import tapster
from tests.support.tiny_adapters import write_tiny_adapter

ASK = {"prompt": "Ahoy there, sailor", "temperature": 0, "n_predict": 12, "return_tokens": True}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("pirate", "poet")):
        write_tiny_adapter(tiny_model(), folder / f"{name}.gguf", seed)
    (folder / "characters").mkdir()
    (folder / "characters/bard.toml").write_text('[sampling]\nlora = "Poet:0.5"\n')
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    adapters = ("--lora", folder / "pirate.gguf", "--lora-scaled", f"{folder}/poet.gguf:0")
    with tapster(folder, "-m", tiny_model(), "-c", 512, "-t", 1, *adapters) as running:
        yield running


def reply(server, **fields):
    return tuple(server.post("/completion", **ASK, **fields)["tokens"])


def test_every_way_to_name_an_adapter_gives_that_adapters_reply(server):
    alike = [
        [[], "pirate", [{"id": 0, "scale": 1}], ["PIRATE", "poet:0"]],
        ["poet:0.5", {"poet": "0.5"}, [{"name": "poet", "scale": 0.5}], [{"id": 1, "scale": 0.5}]],
        ["none", {"pirate": 0}],
        ["pirate, poet", ["poet", "pirate"]],
    ]
    replies = [{reply(server, lora=form) for form in forms} for forms in alike]

    assert [len(group) for group in replies] == [1] * 4
    assert len(set().union(*replies)) == 4
    assert {reply(server, model="character/bard")} == replies[1]
    assert [
        (a["id"], a["name"], a["scale"]) for a in server.client.get("/lora-adapters").json()
    ] == [
        (0, "pirate", 1),
        (1, "poet", 0),
    ]


def test_a_request_cannot_name_a_file_or_an_adapter_that_is_not_loaded(server, folder):
    file = str(folder / "poet.gguf")
    for lora, said in [
        (file, "This model has pirate, poet"),
        ([{"path": file}], "never a path"),
        ([{"id": 2}], "no adapter 2"),
        (["poet", {"id": 1}], "twice"),
        (7, "must name adapters"),
        ({"poet": "loud"}, "lora"),
    ]:
        refused = server.client.post("/completion", json=ASK | {"lora": lora})
        assert refused.status_code == 400 and said in refused.text, refused.text


def test_another_tapster_relays_the_choice(server, tmp_path):
    with open_model(backend=server.url, data_dir=tmp_path) as front:
        texts = [
            front.create_completion(ASK["prompt"], temperature=0, max_tokens=12, lora=lora)[
                "choices"
            ][0]["text"]
            for lora in ("poet", "none")
        ]

    assert texts == [
        server.post("/completion", **ASK, lora=lora)["content"] for lora in ("poet", "none")
    ]
    assert texts[0] != texts[1]


@pytest.mark.parametrize(
    "words",
    [
        "--lora a.gguf --lora-scaled b.gguf:0.5",
        "--lora-scaled a.gguf:1,b.gguf:.5",
        "--lora a.gguf --lora-scaled b.gguf 0.5",
    ],
)
def test_the_flags_take_each_of_llama_servers_spellings(words):
    (entry,) = load_config(None, read_flags(words.split())).models

    assert [(adapter.path, adapter.scale) for adapter in entry.lora] == [
        ("a.gguf", 1),
        ("b.gguf", 0.5),
    ]


@pytest.mark.parametrize(
    ("name", "text", "scale"),
    [
        ("c.toml", '[[models]]\nlora = "poet.gguf:2"', 2),
        ("c.toml", '\ufeff[[models]]\r\nLoRA = ["", { Path = "poet.gguf", scale = "0.5" }]', 0.5),
        ("c.json", json.dumps({"models": [{"model": "m.gguf", "lora_path": "poet.gguf"}]}), 1),
        ("c.kcpps", json.dumps({"model": "m.gguf", "lora": ["poet.gguf"], "loramult": 0.8}), 0.8),
    ],
)
def test_each_kind_of_config_file_names_an_adapter_beside_it(folder, name, text, scale):
    (folder / name).write_bytes(text.encode())
    flags = read_flags(["--config", str(folder / name)])
    ((adapter,),) = [entry.lora for entry in load_config(flags.pop("config", None), flags).models]

    assert (adapter.path, adapter.scale) == (str(folder / "poet.gguf"), scale)


def test_start_up_says_what_is_wrong_with_an_adapter(tiny_model, folder):
    foreign = write_tiny_adapter(tiny_model("sliding-window"), folder / "foreign.gguf", 0)
    for lora, said in [
        ([str(foreign)], "made for this model"),
        ([str(folder / "poet.gguf")] * 2, "'poet', is taken"),
        (["voice.safetensors"], "convert_lora_to_gguf"),
    ]:
        with pytest.raises(StartupError, match=said):
            open_model(tiny_model(), lora=lora, data_dir=folder, ctx_size=256)
