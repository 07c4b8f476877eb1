"""Converted models are loaded in llama.cpp and held against numpy and the tokenizers package."""

import json
import math
import struct
import tracemalloc
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer

from tapster.native.errors import StartupError
from tapster.proxy.models.files import hub
from tapster.proxy.models.files.convert import convert_to_gguf
from tapster.proxy.models.files.locate import locate_model
from tests.support.llama_source import their_python

TEXTS = [
    "Hello world, it's 12345 o'clock!\n\nI'LL see McDonald's   at 9:30...\n/path/to/file",
    " leading space\tand tabs  \n  naïve café 日本語 🦙",
    "the theme of the thesis is 2024's themes (really)!!\r\n",
]
TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
HEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
PATTERNS = {
    "llama-bpe": HEAD + r"\p{N}{1,3}" + TAIL,
    "qwen2": HEAD + r"\p{N}" + TAIL,
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "unknown": r"\w+|\W",
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def learn_merges(texts, count=120):
    """Learnt without splitting the text, so that merges cross borders and a wrong split shows."""
    texts, merges = [" ".join(text) for text in texts], []
    for _ in range(count):
        pairs = Counter(pair for text in texts for pair in pairwise(text.split(" ")))
        left, right = min(pairs, key=lambda pair: (-pairs[pair], len("".join(pair))))
        merges.append([left, right])
        texts = [f" {t} ".replace(f" {left} {right} ", f" {left}{right} ")[1:-1] for t in texts]
    return [list(merge) for merge in dict.fromkeys(map(tuple, merges))]


def tokenizer_json(kind, add_bos=False):
    normalizer = pre_tokenizer = post_processor = None
    sentencepiece = kind in ("sentencepiece", "metaspace")
    if sentencepiece:
        texts = [("▁" + text).replace(" ", "▁") for text in (TEXTS[0], TEXTS[2])]
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(texts)))
        merges = learn_merges(texts, 80)
    else:
        letters = bytes_to_unicode()
        alphabet = list(letters.values())
        merges = learn_merges(["".join(letters[b] for b in text.encode()) for text in TEXTS])

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    if kind == "sentencepiece":
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}, replace]
        normalizer = {"type": "Sequence", "normalizers": steps}
    elif kind == "metaspace":
        metaspace = {"type": "Metaspace", "replacement": "▁", "split": False}
        pre_tokenizer = metaspace | {"prepend_scheme": "always"}
    elif kind == "gpt-2":
        pre_tokenizer = byte_level
    elif kind == "smollm":
        steps = [{"type": "Digits", "individual_digits": True}, byte_level | {"use_regex": True}]
        pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    else:
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [split | {"pattern": {"Regex": PATTERNS[kind]}}, byte_level | {"use_regex": False}]
        pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    if add_bos:
        bos = {"SpecialToken": {"id": "<s>", "type_id": 0}}
        a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        post_processor = {
            "type": "TemplateProcessing",
            "single": [bos, a],
            "pair": [bos, a, bos, b],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        }

    special = ["<s>", "</s>", "<unk>", "<stop>"]
    tokens = dict.fromkeys([*special, *alphabet, *map("".join, merges)])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": index, "content": text, "special": True, **flags}
                for index, text in enumerate(special)
            ],
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "post_processor": post_processor,
            "model": {
                "type": "BPE",
                "vocab": {text: index for index, text in enumerate(tokens)},
                "merges": merges,
                "unk_token": "<unk>",
                "byte_fallback": sentencepiece,
                "ignore_merges": kind in ("llama-bpe", "tekken"),
            },
        }
    )


def random_weights(config):
    rng = np.random.default_rng(0)
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }.items():
            shapes[f"model.layers.{index}.{name}"] = shape
    weights = {}
    for name, shape in shapes.items():
        noise = rng.standard_normal(shape, np.float32)
        weights[f"{name}.weight"] = noise / shape[1] ** 0.5 if len(shape) == 2 else 1 + noise / 5
        if "_proj" in name and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
            weights[f"{name}.bias"] = rng.standard_normal(shape[0], np.float32) / 2
    return weights


def save_safetensors(path, weights, dtype):
    header, body = {}, bytearray()
    for name, values in weights.items():
        if dtype == "BF16":
            data = ((values.view("<u4") + 0x8000) >> 16).astype("<u2").tobytes()
        else:
            data = values.astype({"F16": "<f2", "F32": "<f4", "I8": "i1"}[dtype]).tobytes()
        span = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def write_checkpoint(folder, dtype="F32", shards=1, tokenizer=None, **changes):
    config = CONFIG | changes
    weights = random_weights(config)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(tokenizer or tokenizer_json("gpt-2"))
    if shards == 1:
        save_safetensors(folder / "model.safetensors", weights, dtype)
        return weights
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for file in files:
        save_safetensors(folder / file, {n: weights[n] for n in places if places[n] == file}, dtype)
    return weights


def rope_frequencies(config, head):
    """The frequencies and the attention scale, as the Llama 3 and YaRN papers define them."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 10000))
    plain = base ** (-np.arange(0, head, 2) / head)
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor", 1)
    trained = rope.get("original_max_position_embeddings")
    kept = 0
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((trained * plain / math.tau - low) / (high - low), 0, 1)
    if kind == "yarn":
        fast, slow = (head / 2 * math.log(trained / (n * math.tau), base) for n in (32, 1))
        first, last = max(math.floor(fast), 0), math.ceil(slow)
        kept = 1 - np.clip((np.arange(head // 2) - first) / (last - first), 0, 1)
    scale = 1 + 0.1 * math.log(factor) if kind == "yarn" else 1
    return plain * (kept + (1 - kept) / factor), scale


def reference_logits(config, weights, tokens):
    count, heads = len(tokens), config["num_attention_heads"]
    head = config.get("head_dim", config["hidden_size"] // heads)
    frequencies, scale = rope_frequencies(config, head)
    angles = np.outer(np.arange(count), frequencies)
    cos, sin = np.cos(angles) * scale, np.sin(angles) * scale

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def per_head(x):
        x = x.reshape(count, -1, head).swapaxes(0, 1)
        return x.repeat(heads // len(x), axis=0)

    def rotate(x):
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = weights["model.embed_tokens.weight"][tokens]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (per_head(linear(h, f"{layer}.self_attn.{n}_proj")) for n in "qkv")
        scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / head**0.5))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1)
        x = x + linear(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    output = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    return linear(norm(x, "model.norm"), output)


def convert_and_load(folder, target=None, layers=None):
    target = target or folder / "out" / "model.gguf"
    convert_to_gguf(folder, target, layers)
    return their_python("llama_cpp").Llama(
        str(target),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        # The wrapper's own defaults would override the file's.
        yarn_ext_factor=-1.0,
        verbose=False,
    )


def relative_error(model, config, weights):
    tokens = np.random.default_rng(1).integers(4, 400, 96).tolist()
    model.reset()
    model.eval(tokens)
    expected = reference_logits(config, weights, tokens)
    return np.linalg.norm(model.scores[: len(tokens)] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "BF16", "shards": 3},
        {"dtype": "F16", "tie_word_embeddings": True},
        {"head_dim": 32, "num_key_value_heads": 4},
        {"hidden_size": 48, "intermediate_size": 72},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_theta": 500},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500}},
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500}},
        {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}},
    ],
    ids=lambda changes: "-".join(changes) or "plain",
)
def test_the_converted_model_computes_the_checkpoints_logits(tmp_path, changes):
    weights = write_checkpoint(tmp_path, **changes)
    model, config = convert_and_load(tmp_path), CONFIG | changes

    assert relative_error(model, config, weights) < 0.04
    if any("rope" in key for key in changes):
        assert relative_error(model, CONFIG, weights) > 0.1, "the setting must matter"


def test_a_shortened_model_keeps_its_first_layers(tmp_path):
    weights = write_checkpoint(tmp_path)
    model = convert_and_load(tmp_path, layers=1)

    assert relative_error(model, CONFIG | {"num_hidden_layers": 1}, weights) < 0.04


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize(
    "kind", ["gpt-2", "smollm", "llama-bpe", "qwen2", "tekken", "sentencepiece", "metaspace"]
)
def test_text_gets_the_tokens_of_the_original_tokenizer(tmp_path, kind, add_bos):
    write_checkpoint(tmp_path, tokenizer=tokenizer_json(kind, add_bos))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).compile()
    model = convert_and_load(tmp_path)

    for text in [*TEXTS, "the</s>end"]:
        # Metaspace adds no second space before a leading one; no GGUF can say that.
        text = text.lstrip() if kind == "metaspace" else text
        assert model.tokenize(text.encode(), special=True) == tokenizer.encode(text).ids


def test_settings_files_supply_the_template_the_start_and_every_end(tmp_path):
    write_checkpoint(tmp_path)
    templates = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    settings = {"chat_template": templates, "add_bos_token": True, "eos_token": {"content": "</s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3, 1]}')
    model = convert_and_load(tmp_path)
    llama_cpp = their_python("llama_cpp")
    vocab = llama_cpp.llama_model_get_vocab(model.model)

    assert model.metadata["tokenizer.chat_template"] == "D"
    assert model.tokenize(b"") == [0]
    assert [t for t in range(448) if llama_cpp.llama_vocab_is_eog(vocab, t)] == [1, 3]

    (tmp_path / "chat_template.jinja").write_text("é", encoding="utf-8")
    model = convert_and_load(tmp_path, tmp_path / "second.gguf")
    assert model.metadata["tokenizer.chat_template"] == "é"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"vocab_size": 300}, "more tokens"),
        ({"dtype": "I8"}, "stored as I8"),
        ({"tokenizer": tokenizer_json("unknown")}, "splits text"),
        ({"tokenizer": tokenizer_json("sentencepiece").replace('"1.0"', '"2.0"')}, "version"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, changes, reason):
    write_checkpoint(tmp_path, **changes)

    with pytest.raises(StartupError, match=f"{reason}.*use a GGUF"):
        convert_to_gguf(tmp_path, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("lm_head.weight", None, "lacks the tensor lm_head"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(16), "q_norm"),
        ("model.norm.weight", np.ones(32), "shape"),
        ("model.norm.weight", np.full(64, np.nan), "out of range"),
    ],
)
def test_wrong_weights_are_refused_and_leave_no_file(tmp_path, name, values, reason):
    weights = write_checkpoint(tmp_path) | {name: values}
    kept = {name: values for name, values in weights.items() if values is not None}
    save_safetensors(tmp_path / "model.safetensors", kept, "F32")

    with pytest.raises(StartupError, match=reason):
        convert_to_gguf(tmp_path, tmp_path / "out" / "model.gguf")
    assert list(tmp_path.glob("out/*")) == []


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_cut_off_weights_are_called_damaged(tmp_path, kept):
    write_checkpoint(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])

    with pytest.raises(StartupError, match="damaged or incomplete"):
        convert_to_gguf(tmp_path, tmp_path / "model.gguf")


def test_memory_does_not_grow_with_the_model(tmp_path):
    write_checkpoint(tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=24)
    tracemalloc.start()
    convert_to_gguf(tmp_path, tmp_path / "model.gguf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < (tmp_path / "model.gguf").stat().st_size / 2


def test_a_folder_is_converted_once_and_again_when_it_changes(tmp_path):
    folder, models_dir = tmp_path / "Tiny-1.5", tmp_path / "models"
    write_checkpoint(folder)
    first = locate_model(str(folder), models_dir)
    written = first.path.stat().st_mtime_ns

    assert first.name == "Tiny-1.5"
    assert locate_model(f"{folder}:q8_0", models_dir) == first
    assert first.path.stat().st_mtime_ns == written

    write_checkpoint(folder, num_hidden_layers=1)
    (broken_off := models_dir / ".converting-abc").mkdir()
    second = locate_model(str(folder), models_dir)
    assert not broken_off.exists()
    assert list(models_dir.glob("[!.]*")) == [second.path] != [first.path]


@pytest.mark.slow
def test_a_real_model_tokenizes_and_answers_as_published(tmp_path):
    folder = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    model = convert_and_load(folder, tmp_path / "model.gguf")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    question = [{"role": "user", "content": "Name the capital of France in one word."}]
    reply = model.create_chat_completion(question, temperature=0, max_tokens=30)["choices"][0]

    for text in [*TEXTS, "<|im_start|>user\nHi<|im_end|>\n"]:
        assert model.tokenize(text.encode(), special=True) == tokenizer.encode(text).ids
    assert "Paris" in reply["message"]["content"]
    assert reply["finish_reason"] == "stop"
