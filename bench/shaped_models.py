"""Random models with the shapes of Gemma 4 and Qwen 3.5, and SmolLM2's tokenizer."""

from pathlib import Path

import gguf
import numpy as np

from tests.support.models import MODELS_DIR, smol_model
from tests.support.scripted_model import read_tokenizer, save_with_fields
from tests.support.tiny_models import describe_gemma4

_VOCABULARY, _WINDOW = 49152, 1024
_Q8 = gguf.GGMLQuantizationType.Q8_0


class _Writer:
    def __init__(self, path: Path, architecture: str, layers: int, width: int) -> None:
        self.file, self.width = gguf.GGUFWriter(path, architecture), width
        self._random = np.random.default_rng(0)
        self.file.add_context_length(32768)
        self.file.add_embedding_length(width)
        self.file.add_block_count(layers)
        self.file.add_feed_forward_length(3 * width)
        self.linear("token_embd", _VOCABULARY, width)
        self.vector("output_norm.weight", width)

    def linear(self, name: str, outputs: int, inputs: int) -> None:
        values = self._random.standard_normal((outputs, inputs), np.float32) / inputs**0.5
        self.file.add_tensor(f"{name}.weight", gguf.quantize(values, _Q8), raw_dtype=_Q8)

    def vector(self, name: str, shape: int | tuple[int, int], value: float = 1) -> None:
        self.file.add_tensor(name, np.full(shape, value, np.float32))

    def attention(self, block: str, queries: int, heads: int, kv_heads: int, head: int) -> None:
        for name, size in (("q", queries), ("k", kv_heads * head), ("v", kv_heads * head)):
            self.linear(f"{block}.attn_{name}", size, self.width)
        self.linear(f"{block}.attn_output", self.width, heads * head)
        self.vector(f"{block}.attn_q_norm.weight", head, head**-0.5)
        self.vector(f"{block}.attn_k_norm.weight", head)

    def rest(self, block: str, *norms: str) -> None:
        for norm in ("attn_norm", "post_attention_norm", *norms):
            self.vector(f"{block}.{norm}.weight", self.width)
        for name in ("gate", "up"):
            self.linear(f"{block}.ffn_{name}", 3 * self.width, self.width)
        self.linear(f"{block}.ffn_down", self.width, 3 * self.width)

    def save(self) -> None:
        save_with_fields(self.file, list(read_tokenizer(smol_model()).values()))


def gemma4_shaped(layers: int = 30, width: int = 512) -> Path:
    """Five layers of every six see only a window."""
    path = MODELS_DIR / f"gemma4-shaped-{layers}-{width}.gguf"
    if not path.exists():
        model, heads = _Writer(path, "gemma4", layers, width), width // 64
        slides = [layer % 6 != 5 for layer in range(layers)]
        describe_gemma4(model.file, slides, heads, (heads // 2, 1), (64, 128), _WINDOW)
        model.file.add_tensor(
            "rope_freqs.weight", np.float32(np.where(np.arange(64) < 16, 1, 1e30))
        )
        for layer, is_sliding in enumerate(slides):
            kv_heads, head = (heads // 2, 64) if is_sliding else (1, 128)
            model.attention(f"blk.{layer}", heads * head, heads, kv_heads, head)
            model.rest(f"blk.{layer}", "ffn_norm", "post_ffw_norm")
        model.save()
    return path


def qwen35_shaped(layers: int = 28, width: int = 512, *, has_27b_cache: bool = False) -> Path:
    """Three layers of every four are recurrent."""
    path = MODELS_DIR / f"qwen35-shaped-{layers}-{width}{'-27b-cache' * has_27b_cache}.gguf"
    if path.exists():
        return path
    model = _Writer(path, "qwen35", layers, width)
    heads, kv_heads, head = (4, 4, 256) if has_27b_cache else (width // 64, 2, 128)
    groups, states, state = (16, 48, 128) if has_27b_cache else (width // 128, width // 64, 64)
    file, inner = model.file, states * state
    file.add_head_count(heads)
    file.add_head_count_kv(kv_heads)
    file.add_key_length(head)
    file.add_value_length(head)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_rope_dimension_count(head // 4)
    file.add_rope_freq_base(1e7)
    file.add_rope_dimension_sections([11, 11, 10, 0] if has_27b_cache else [6, 5, 5, 0])
    file.add_uint32("qwen35.full_attention_interval", 4)
    file.add_ssm_conv_kernel(4)
    file.add_ssm_inner_size(inner)
    file.add_ssm_state_size(state)
    file.add_ssm_time_step_rank(states)
    file.add_ssm_group_count(groups)
    for layer in range(layers):
        block, mixed = f"blk.{layer}", 2 * groups * state + inner
        model.rest(block)
        if layer % 4 == 3:
            model.attention(block, 2 * heads * head, heads, kv_heads, head)
            continue
        for name, size in (
            ("attn_qkv", mixed),
            ("attn_gate", inner),
            ("ssm_alpha", states),
            ("ssm_beta", states),
        ):
            model.linear(f"{block}.{name}", size, width)
        model.linear(f"{block}.ssm_out", width, inner)
        model.vector(f"{block}.ssm_conv1d.weight", (mixed, 4), 0.5)
        model.vector(f"{block}.ssm_dt.bias", states, 0)
        model.vector(f"{block}.ssm_a", states, -0.02)
        model.vector(f"{block}.ssm_norm.weight", state)
    model.save()
    return path
