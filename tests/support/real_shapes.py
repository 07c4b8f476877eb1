"""Models with the shapes of ones that are too large to run here.

The sparse ones have Q4_K_M's real sizes and no weights, for a dry run. The rest are random.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from tests.support.llama_source import llama_source
from tests.support.scripted_model import read_tokenizer, vocabulary_size, write_fields
from tests.support.tiny_models import CHATML_TEMPLATE, describe_gemma4
from tests.support.work_folder import made_once

Type = gguf.GGMLQuantizationType


class _File:
    def __init__(
        self, path: Path, architecture: str, vocabulary: str, *, is_sparse: bool, seed: int = 0
    ) -> None:
        self._path, self._is_sparse, self._size = path, is_sparse, 0
        self.keys, self._random = gguf.GGUFWriter(path, architecture), np.random.default_rng(seed)
        self._tokenizer = read_tokenizer(llama_source() / f"models/ggml-vocab-{vocabulary}.gguf")
        self.tokens = vocabulary_size(self._tokenizer)
        self.keys.add_chat_template(CHATML_TEMPLATE)

    def describe(self, layers: int, width: int, inner: int) -> None:
        self.keys.add_block_count(layers)
        self.keys.add_context_length(131_072)
        self.keys.add_embedding_length(width)
        self.keys.add_feed_forward_length(inner)

    def describe_heads(self, heads: int, kv_heads: int, size: int) -> None:
        self.keys.add_head_count(heads)
        self.keys.add_head_count_kv(kv_heads)
        self.keys.add_key_length(size)
        self.keys.add_value_length(size)
        self.keys.add_rope_dimension_count(size)
        self.keys.add_layer_norm_rms_eps(1e-6)

    def describe_experts(self, count: int, used: int, inner: int) -> None:
        self.keys.add_expert_count(count)
        self.keys.add_expert_used_count(used)
        self.keys.add_expert_feed_forward_length(inner)

    def add(self, name: str, *shape: int, kind: Type = Type.F32, fill: object = None) -> None:
        name = name if name.endswith(".bias") else f"{name}.weight"
        if self._is_sparse:
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = int(np.prod(shape)) // block * block_bytes
            self.keys.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
            self._size += gguf.GGUFWriter.ggml_pad(size, self.keys.data_alignment)
        elif fill is not None:
            self.keys.add_tensor(name, np.full(shape, fill, np.float32))
        else:
            values = self._random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
            self.keys.add_tensor(name, gguf.quantize(values, Type.Q8_0), raw_dtype=Type.Q8_0)

    def close(self) -> None:
        write_fields(self.keys, list(self._tokenizer.values()))
        (self.keys.write_ti_data_to_file if self._is_sparse else self.keys.write_tensors_to_file)()
        self.keys.close()
        os.truncate(self._path, self._path.stat().st_size + self.keys.data_alignment + self._size)


def _finer(layer: int, layers: int) -> Type:
    """Q4_K_M keeps some tensors of these layers at six bits."""
    is_inner = layers // 8 <= layer < 7 * layers // 8
    return Type.Q4_K if is_inner and (layer - layers // 8) % 3 != 2 else Type.Q6_K


def _gemma(
    path: Path,
    width: int,
    heads: int,
    *,
    layers: int = 60,
    kv_heads: tuple[int, int] = (16, 4),
    head_sizes: tuple[int, int] = (256, 512),
    is_sparse: bool = False,
) -> None:
    file = _File(path, "gemma4", "gemma-4" if is_sparse else "qwen2", is_sparse=is_sparse)
    slides, inner, pairs = (
        [layer % 6 != 5 for layer in range(layers)],
        4 * width,
        head_sizes[1] // 2,
    )
    file.describe(layers, width, inner)
    describe_gemma4(file.keys, slides, heads, kv_heads, head_sizes, 1024)
    file.add("token_embd", file.tokens, width, kind=Type.Q6_K)
    file.add("output_norm", width, fill=1)
    file.add("rope_freqs", pairs, fill=np.where(np.arange(pairs) < pairs // 4, 1, 1e30))
    for layer, has_window in enumerate(slides):
        block, size = f"blk.{layer}", head_sizes[not has_window]
        keys = size * kv_heads[not has_window]
        for norm in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            file.add(f"{block}.{norm}", width, fill=1)
        file.add(f"{block}.attn_q_norm", size, fill=size**-0.5)
        file.add(f"{block}.attn_k_norm", size, fill=1)
        file.add(f"{block}.attn_q", heads * size, width, kind=Type.Q4_K)
        file.add(f"{block}.attn_k", keys, width, kind=Type.Q4_K)
        if has_window:
            file.add(f"{block}.attn_v", keys, width, kind=_finer(layer, layers))
        file.add(f"{block}.attn_output", width, heads * size, kind=Type.Q4_K)
        _add_feed_forward(file, block, "", (inner, width), _finer(layer, layers))
    file.close()


def _add_feed_forward(file: _File, block: str, suffix: str, shape: tuple, down: Type) -> None:
    *experts, inner, width = shape
    for part in ("gate", "up"):
        file.add(f"{block}.ffn_{part}{suffix}", *shape, kind=Type.Q4_K)
    file.add(f"{block}.ffn_down{suffix}", *experts, width, inner, kind=down)


def _plain(
    path: Path, layers: int, width: int, inner: int, kv_heads: int, experts: int = 0
) -> None:
    file = _File(path, "qwen3moe" if experts else "llama", "qwen2", is_sparse=True)
    file.describe(layers, width, inner)
    file.describe_heads(32, kv_heads, 128)
    if experts:
        file.describe_experts(experts, 8, inner)
    file.add("token_embd", file.tokens, width, kind=Type.Q4_K)
    file.add("output", file.tokens, width, kind=Type.Q6_K)
    file.add("output_norm", width)
    for layer in range(layers):
        block, finer = f"blk.{layer}", _finer(layer, layers)
        file.add(f"{block}.attn_norm", width)
        file.add(f"{block}.ffn_norm", width)
        file.add(f"{block}.attn_q", 4096, width, kind=Type.Q4_K)
        file.add(f"{block}.attn_k", kv_heads * 128, width, kind=Type.Q4_K)
        file.add(f"{block}.attn_v", kv_heads * 128, width, kind=finer)
        file.add(f"{block}.attn_output", width, 4096, kind=Type.Q4_K)
        if experts:
            _add_feed_forward(file, block, "_exps", (experts, inner, width), finer)
            file.add(f"{block}.attn_q_norm", 128)
            file.add(f"{block}.attn_k_norm", 128)
            file.add(f"{block}.ffn_gate_inp", experts, width)
        else:
            _add_feed_forward(file, block, "", (inner, width), finer)
    file.close()


def write_gpt_oss(path: Path, seed: int = 0, layers: int = 24) -> Path:
    """Small layers, with attention sinks, experts, a window and YaRN."""
    file, width, inner = _File(path, "gpt-oss", "qwen2", is_sparse=False, seed=seed), 256, 128
    file.describe(layers, width, inner)
    file.describe_heads(8, 2, 64)
    file.describe_experts(8, 4, inner)
    file.keys.add_sliding_window(128)
    file.keys.add_rope_freq_base(150_000.0)
    file.keys.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    file.keys.add_rope_scaling_factor(32.0)
    file.keys.add_rope_scaling_orig_ctx_len(4096)
    file.add("token_embd", file.tokens, width)
    file.add("output", file.tokens, width)
    file.add("output_norm", width, fill=1)
    weights = {
        "attn_q": (512, width), "attn_k": (128, width), "attn_v": (128, width),
        "attn_output": (width, 512), "ffn_gate_inp": (8, width), "ffn_gate_exps": (8, inner, width),
        "ffn_up_exps": (8, inner, width), "ffn_down_exps": (8, width, inner),
    }  # fmt: skip
    for block in (f"blk.{layer}" for layer in range(layers)):
        for part, shape in weights.items():
            file.add(f"{block}.{part}", *shape)
            if part.startswith("ffn") or part == "attn_output":
                file.add(f"{block}.{part}.bias", *shape[:-1], fill=0)
        file.add(f"{block}.attn_norm", width, fill=1)
        file.add(f"{block}.post_attention_norm", width, fill=1)
        file.add(f"{block}.attn_sinks", 8, fill=0)
    file.close()
    return path


_SHAPES: dict[str, Callable[[Path], None]] = {
    "gemma-31b": partial(_gemma, width=5376, heads=32, is_sparse=True),
    "nemo-12b": partial(_plain, layers=40, width=5120, inner=14336, kv_heads=8),
    "qwen-30b-a3b": partial(_plain, layers=48, width=2048, inner=768, kv_heads=4, experts=128),
    # Its cache on a very thin body, so that copies cost what they would.
    "gemma-31b-cache": partial(_gemma, width=32, heads=16),
    # The same window, and each part of the cache 160 times smaller.
    "gemma-31b-scaled": partial(
        _gemma, width=32, heads=4, layers=6, kv_heads=(4, 2), head_sizes=(64, 64)
    ),
    "gemma-small": partial(_gemma, width=512, heads=2, layers=12, kv_heads=(2, 1)),
}


def real_shape(name: str) -> Path:
    return made_once(f"{name}.gguf", _SHAPES[name])
