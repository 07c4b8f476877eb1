import re
from pathlib import Path

import pytest

from tapster.native.errors import StartupError
from tapster.native.settings import CacheSettings
from tapster.proxy.config import Config, ModelEntry, load_config

EXAMPLE = Path(__file__).parents[2] / "config.example.toml"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **flags):
        path = tmp_path / "config.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, flags)

    return write_and_load


def test_the_example_holds_every_key_and_changes_no_default(load):
    text = EXAMPLE.read_text(encoding="utf-8")
    # rope_scale and rope_freq_scale exclude each other.
    every_key = load(re.sub(r"(?m)^# (?!rope_freq_scale)(\w+ = )", r"\1", text))

    assert load(text).model_dump() == load("").model_dump()
    assert every_key.model_fields_set == set(Config.model_fields)
    assert every_key.cache.model_fields_set == set(CacheSettings.model_fields)
    assert set(ModelEntry.model_fields) - every_key.models[0].model_fields_set == {
        "rope_freq_scale"
    }
    assert "# rope_freq_scale = " in text


def test_flags_win_over_the_file(load):
    text = 'port = 1\nhost = "::1"\n[cache]\nram_mib = 5\n[[models]]\nctx_size = 512\nthreads = 3'

    config = load(text, port="2", ctx_size="1024", cache_ram="7")

    assert (config.port, config.host, config.cache.ram_mib) == (2, "::1", 7)
    assert (config.models[0].ctx_size, config.models[0].threads) == (1024, 3)


def test_a_file_as_people_save_it_reads_like_a_clean_one(load):
    clean = 'port = 80\nallowed_hosts = ["a"]\n[cache]\nheal = false\n[[models]]\nflash_attn = "on"'
    clean += '\ncache_type_k = "q8_0"\ngpu_layers = "all"'
    typed = '\ufeffPort = " 80"\r\napi-key = ""\r\nallowed_hosts = ["", "A "]'
    typed += '\r\n[Cache]\r\nheal = "False"'
    typed += '\r\n[[Models]]\r\nflash-attn = true\r\nCACHE_TYPE_K = "Q8_0"\r\ngpu_layers = -1\r\n'

    assert load(typed).model_dump() == load(clean).model_dump()


def test_relative_paths_start_at_the_file(load, tmp_path):
    (tmp_path / "a.gguf").touch()

    config = load('data_dir = "data"\n[[models]]\nmodel = "a.gguf"\n[[models]]\nmodel = "own/repo"')

    assert config.data_dir == tmp_path / "data"
    assert [entry.model for entry in config.models] == [str(tmp_path / "a.gguf"), "own/repo"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("prot = 1", "prot is not a setting. The nearest is port"),
        ("[[models]]\nctx = 1", "models.ctx is not a setting. The nearest is ctx_size"),
        ("ctx_size = 512", "ctx_size belongs under [[models]]"),
        ("[cache]\nport = 1", "port belongs above the first table"),
        ("[models]\nmodel = 'a'", "two pairs of brackets"),
        ("port = 70000", "port: Input should be less than or equal to 65535"),
        ("port = 1\nPORT = 2", "port is set twice"),
        ("allowed_origins = ['localhost:8000']", "as in http://localhost:8000"),
        ('data_dir = "C:\\Users"', "single quotes"),
        ("port = 1".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, said):
    with pytest.raises(StartupError, match=r"config\.toml.*" + re.escape(said)):
        load(text)


def test_a_bad_flag_is_named():
    with pytest.raises(StartupError, match=r"^--ctx-size: "):
        load_config(None, {"ctx_size": "big"})
    with pytest.raises(StartupError, match=r"^--cache-ram: "):
        load_config(None, {"cache_ram": "-1"})
