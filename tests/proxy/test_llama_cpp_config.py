"""llama-cpp-python's config file, and the tokenizers that it names."""

import json

import pytest

from tapster.native.errors import StartupError
from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.proxy.config import load_config
from tapster.proxy.models.files import hub
from tapster.proxy.models.files.other_tokenizer import locate_tokenizer
from tests.support.apis import ask
from tests.support.llama_source import llama_source
from tests.support.models import one_layer_model, smol_repo
from tests.support.scripted_model import write_scripted_model
from tests.support.server import tapster

pytestmark = pytest.mark.slow

AS_PEOPLE_WRITE_IT = {
    "host": "0.0.0.0",
    "port": "6000",
    "interrupt_requests": "False",
    "api_key": "sk-1",
    "models": [
        {"model": "a.gguf", "model_alias": "gpt-4", "n_ctx": "4096", "chat_format": "ChatML", "n_gpu_layers": -1, "n_threads": -1, "offload_kqv": "true", "flash_attn": False, "type_k": 8, "rope_freq_base": 0.0, "last_n_tokens_size": 32, "draft_model": "prompt-lookup", "use_mlock": True, "lora_path": None},
        {"model": "*Q4_0.gguf", "hf_model_repo_id": "some/repo"},
    ],
}  # fmt: skip


def loaded(folder, document):
    path = folder / "config.json"
    path.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(document, indent=1).replace("\n", "\r\n").encode()
    )
    return load_config(path, {})


def test_their_file_is_read_and_the_keys_without_effect_are_named(tmp_path, caplog):
    config = loaded(tmp_path, AS_PEOPLE_WRITE_IT)

    first, second = config.models
    assert (config.host, config.port, config.api_key) == ("0.0.0.0", 6000, "sk-1")
    assert (first.alias, first.ctx_size, first.chat_format, first.gpu_layers) == (
        "gpt-4",
        4096,
        "chatml",
        "all",
    )
    assert (first.threads, first.flash_attn, first.cache_type_k, first.rope_freq_base) == (
        None,
        "off",
        "q8_0",
        None,
    )
    assert (first.defaults, second.model) == ({"repeat_last_n": 32}, "some/repo:Q4_0")
    assert caplog.messages[-1].endswith("no effect: draft_model.")
    assert loaded(tmp_path, {"models": [{"model": "a.gguf"}]}).port == 8000


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"lora_base": "x"}, "lora_base"),
        ({"n_ctx": "big"}, "n_ctx"),
        ({"rope_freq_scale": float("nan")}, "rope_freq_scale"),
        ({"chat_format": "llava-1-5"}, "no chat format"),
    ],
)
def test_what_would_change_the_answers_stops_the_start(tmp_path, entry, cause):
    with pytest.raises(StartupError, match=cause):
        loaded(tmp_path, {"models": [{"model": "a.gguf", **entry}]})


def test_a_tokenizer_config_without_a_template_is_not_passed_over(tmp_path):
    (path := tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')

    with pytest.raises(StartupError, match="holds no chat_template"):
        locate_tokenizer(None, str(path))


def sentencepiece_tokenizer(vocabulary):
    """RenderedPrompt out as zephyr's is. With no merges it spells a prompt letter by letter."""
    pieces = {f"<0x{byte:02X}>": 3 + byte for byte in range(256)} | {
        "<unk>": 0,
        "<s>": 1,
        "</s>": 2,
    }
    pieces |= {vocabulary.spelling(t).replace(" ", "▁"): t for t in range(259, vocabulary.size)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    swap = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    back = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": pieces[t], "content": t, "special": True, **plain}
            for t in ("<unk>", "<s>", "</s>")
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, swap],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [back, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": {
            "type": "BPE",
            "vocab": pieces,
            "merges": [],
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
    }


def test_a_sentencepiece_tokenizer_replaces_the_ggufs_and_the_stream_keeps_its_spaces(tmp_path):
    vocabulary = Vocabulary(Model(llama_source() / "models/ggml-vocab-llama-spm.gguf"))
    script = [*vocabulary.tokenize("x:")[-1:], *vocabulary.tokenize("Hello there 🦊 friend")]
    write_scripted_model("llama-spm", [script], tmp_path / "model.gguf")
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/tokenizer.json").write_text(json.dumps(sentencepiece_tokenizer(vocabulary)))
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "hf/tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "eos_token": {"content": "</s>"}})
    )
    entry = {
        "model": "model.gguf",
        "hf_pretrained_model_name_or_path": "hf",
        "chat_format": "hf-autotokenizer",
        "n_ctx": 256,
    }
    (tmp_path / "c.json").write_text(json.dumps({"models": [entry]}))

    with tapster(tmp_path, "--config_file", tmp_path / "c.json", "-t", 1) as server:
        texts = {ask(server, "chat", "Say:", stream=stream).text for stream in (False, True)}

        assert texts == {" Hello there 🦊 friend"}
        assert server.post("/extras/tokenize/count", input="Hello")["count"] == 6
        assert (
            server.post("/apply-template", messages=[{"role": "user", "content": "Hi"}])["prompt"]
            == "<user>Hi</s>"
        )


def test_a_byte_level_tokenizer_agrees_with_the_gguf_and_a_blocked_port_is_named(tmp_path):
    folder = str(hub.fetch(smol_repo(), None))
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": "T{{ messages[0].content }}"}))
    entry = {
        "model": str(one_layer_model()),
        "hf_pretrained_model_name_or_path": folder,
        "hf_tokenizer_config_path": "t.json",
    }
    (tmp_path / "c.json").write_text(json.dumps({"models": [entry]}))
    text, own = "<|im_start|> Tea,\n 茶 🦊", Vocabulary(Model(one_layer_model()))

    with tapster(tmp_path, "--config", tmp_path / "c.json", "-t", 1, port=6697) as server:
        assert server.post("/tokenize", content=text)["tokens"] == own.tokenize(text)
        assert server.post("/detokenize", tokens=own.tokenize(text))["content"] == text
        assert server.client.get("/props").json()["chat_template"].startswith("T{{")
    assert "Browsers refuse port 6697" in server.log
