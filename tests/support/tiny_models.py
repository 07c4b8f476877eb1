"""Random-weight models, one for each way that llama.cpp remembers a context.

They write nonsense, but their logits depend on distant tokens and on position, so a wrong cache
shows. A byte's token id is its value.
"""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

IM_START = 256
IM_END = 257
EOS = IM_END
VOCAB_SIZE = 258
TRAINED_CONTEXT = 8192
SLIDING_WINDOW = 64
CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

LAYERS = 2
WIDTH = 128
HEAD_SIZE = 64
HEADS = WIDTH // HEAD_SIZE
KV_HEADS = 1
FEED_FORWARD = 128
EXPERTS = 8
CONV_KERNEL = 4
LOGIT_SPREAD = 1.5
NORM_EPSILON = 1e-5


class _Model:
    """A GGUF file under construction. Shapes are NumPy's: outputs first."""

    def __init__(self, architecture: str, path: Path, layers: int, tensors_per_part: int) -> None:
        self.blocks = [f"blk.{layer}" for layer in range(layers)]
        self.writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
        self.random = np.random.default_rng(0)

    def add(self, name: str, values: np.ndarray) -> None:
        self.writer.add_tensor(name, values.astype(np.float32))

    def linear(self, name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        """Inputs of unit variance give outputs whose deviation is `gain`."""
        self.add(f"{name}.weight", self.random.normal(0, gain / inputs**0.5, (outputs, inputs)))

    def embedding(self, name: str, rows: int, deviation: float = 1.0) -> None:
        self.add(f"{name}.weight", self.random.normal(0, deviation, (rows, WIDTH)))

    def norm(self, name: str, size: int = WIDTH) -> None:
        self.add(f"{name}.weight", np.ones(size))

    def bias(self, name: str, size: int = WIDTH) -> None:
        self.add(f"{name}.bias", np.zeros(size))

    def save(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


def write_tiny_model(kind: str, path: Path, layers: int = LAYERS) -> Path:
    _write(kind, path, layers)
    return path


def write_split_model(folder: Path) -> Path:
    """Write the "llama" kind in two parts and return the first."""
    _write("llama", folder / "tiny.gguf", tensors_per_part=12)
    return folder / "tiny-00001-of-00002.gguf"


def _write(kind: str, path: Path, layers: int = LAYERS, tensors_per_part: int = 0) -> None:
    architecture, add_body = _RECIPES[kind]
    model = _Model(architecture, path, layers, tensors_per_part)
    model.writer.add_name(f"tiny-{kind}")
    model.writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    model.writer.add_context_length(TRAINED_CONTEXT)
    model.writer.add_embedding_length(WIDTH)
    model.writer.add_block_count(layers)
    add_byte_vocabulary(model.writer)
    # Gemma multiplies its embeddings by the root of the width, which would drown the context.
    model.embedding("token_embd", VOCAB_SIZE, WIDTH**-0.5 if "gemma" in architecture else 1.0)
    add_body(model)
    model.norm("output_norm")
    model.linear("output", VOCAB_SIZE, WIDTH, LOGIT_SPREAD)
    model.save()


def add_byte_vocabulary(writer: gguf.GGUFWriter) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*_byte_spellings(), "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL] * 2)
    # The loader demands a merge. This one can never apply.
    writer.add_token_merges(["<|im_start|> <|im_end|>"])
    writer.add_bos_token_id(IM_START)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML_TEMPLATE)


def _byte_spellings() -> list[str]:
    """Byte-level BPE spells invisible bytes with the characters from U+0100 on."""
    invisible = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + invisible.index(byte) if byte in invisible else byte) for byte in range(256)]


def _describe_transformer(writer: gguf.GGUFWriter, kv_heads: int = KV_HEADS) -> None:
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(kv_heads)


def _describe_rotary_transformer(writer: gguf.GGUFWriter) -> None:
    _describe_transformer(writer)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_rope_freq_base(10_000.0)


def _add_attention(model: _Model, block: str, query_size: int = WIDTH) -> None:
    model.norm(f"{block}.attn_norm")
    model.linear(f"{block}.attn_q", query_size, WIDTH)
    model.linear(f"{block}.attn_k", KV_HEADS * HEAD_SIZE, WIDTH)
    model.linear(f"{block}.attn_v", KV_HEADS * HEAD_SIZE, WIDTH)
    # Attention averages many values into a small one; the gain keeps the context audible.
    model.linear(f"{block}.attn_output", WIDTH, WIDTH, gain=4.0)


def _add_head_norms(model: _Model, block: str) -> None:
    model.norm(f"{block}.attn_q_norm", HEAD_SIZE)
    model.norm(f"{block}.attn_k_norm", HEAD_SIZE)


def _add_feed_forward(model: _Model, block: str, norm: str = "ffn_norm") -> None:
    model.norm(f"{block}.{norm}")
    model.linear(f"{block}.ffn_gate", FEED_FORWARD, WIDTH)
    model.linear(f"{block}.ffn_up", FEED_FORWARD, WIDTH)
    model.linear(f"{block}.ffn_down", WIDTH, FEED_FORWARD)


def _add_llama(model: _Model) -> None:
    _describe_rotary_transformer(model.writer)
    for block in model.blocks:
        _add_attention(model, block)
        _add_feed_forward(model, block)


def _add_qwen2vl(model: _Model) -> None:
    model.writer.add_rope_dimension_sections([8, 12, 12, 0])
    _add_llama(model)


def _add_gemma3(model: _Model) -> None:
    model.writer.add_sliding_window(SLIDING_WINDOW)
    model.writer.add_sliding_window_pattern(2)  # a sliding layer, then a full one
    _add_llama(model)
    for block in model.blocks:
        _add_head_norms(model, block)
        model.norm(f"{block}.post_attention_norm")
        model.norm(f"{block}.post_ffw_norm")


def _add_gemma4(model: _Model) -> None:
    """Its sliding layers have two narrow heads of keys, and its full layers one wide head."""
    slides = [layer % 2 == 0 for layer in range(len(model.blocks))]
    describe_gemma4(model.writer, slides, HEADS, (2, 1), (HEAD_SIZE, 2 * HEAD_SIZE), SLIDING_WINDOW)
    model.writer.add_feed_forward_length(FEED_FORWARD)
    model.add("rope_freqs.weight", np.where(np.arange(HEAD_SIZE) < HEAD_SIZE // 4, 1, 1e30))
    for block, is_sliding in zip(model.blocks, slides, strict=True):
        head = HEAD_SIZE if is_sliding else 2 * HEAD_SIZE
        for norm in ("attn_norm", "post_attention_norm", "post_ffw_norm"):
            model.norm(f"{block}.{norm}")
        model.linear(f"{block}.attn_q", HEADS * head, WIDTH)
        model.linear(f"{block}.attn_k", 2 * HEAD_SIZE, WIDTH)
        model.linear(f"{block}.attn_v", 2 * HEAD_SIZE, WIDTH)
        model.linear(f"{block}.attn_output", WIDTH, HEADS * head)
        # Gemma 4 leaves the scaling of attention to these weights.
        model.add(f"{block}.attn_q_norm.weight", np.full(head, head**-0.5))
        model.norm(f"{block}.attn_k_norm", head)
        _add_feed_forward(model, block)


def describe_gemma4(
    writer: gguf.GGUFWriter,
    slides: list[bool],
    heads: int,
    kv_heads: tuple[int, int],
    head_sizes: tuple[int, int],
    window: int,
) -> None:
    """Each pair gives the sliding layers' value and then the full layers'."""
    writer.add_head_count(heads)
    writer.add_head_count_kv([kv_heads[0] if sliding else kv_heads[1] for sliding in slides])
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_sliding_window(window)
    writer.add_array("gemma4.attention.sliding_window_pattern", slides)
    writer.add_uint32("gemma4.embedding_length_per_layer_input", 0)
    writer.add_rope_freq_base(1e6)
    writer.add_float32("gemma4.rope.freq_base_swa", 1e4)
    for suffix, size in zip(("_swa", ""), head_sizes, strict=True):
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            writer.add_uint32(f"gemma4.{key}{suffix}", size)


def _add_experts(model: _Model) -> None:
    _describe_rotary_transformer(model.writer)
    model.writer.add_expert_count(EXPERTS)
    model.writer.add_expert_used_count(EXPERTS // 2)
    for block in model.blocks:
        _add_attention(model, block)
        model.norm(f"{block}.ffn_norm")
        model.linear(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
        for name in ("gate", "up", "down"):
            weights = model.random.normal(0, WIDTH**-0.5, (EXPERTS, FEED_FORWARD, WIDTH))
            model.add(f"{block}.ffn_{name}_exps.weight", weights)


def _add_mamba(model: _Model) -> None:
    inner, state, rank = 2 * WIDTH, 16, 8
    model.writer.add_feed_forward_length(0)
    model.writer.add_head_count(0)
    model.writer.add_layer_norm_rms_eps(NORM_EPSILON)
    model.writer.add_ssm_conv_kernel(CONV_KERNEL)
    model.writer.add_ssm_inner_size(inner)
    model.writer.add_ssm_state_size(state)
    model.writer.add_ssm_time_step_rank(rank)
    for block in model.blocks:
        model.norm(f"{block}.attn_norm")
        model.linear(f"{block}.ssm_in", 2 * inner, WIDTH)
        model.linear(f"{block}.ssm_conv1d", inner, CONV_KERNEL)
        model.bias(f"{block}.ssm_conv1d", inner)
        model.linear(f"{block}.ssm_x", rank + 2 * state, inner)
        model.linear(f"{block}.ssm_dt", inner, rank)
        model.bias(f"{block}.ssm_dt", inner)
        # Slow decay rates, so that the state remembers hundreds of tokens.
        model.add(f"{block}.ssm_a", -np.tile(np.geomspace(0.005, 0.5, state), (inner, 1)))
        model.add(f"{block}.ssm_d", np.ones(inner))
        model.linear(f"{block}.ssm_out", WIDTH, inner, gain=0.2)


def _add_qwen35(model: _Model) -> None:
    _describe_rotary_transformer(model.writer)
    model.writer.add_rope_dimension_sections([11, 11, 10, 0])
    model.writer.add_uint32("qwen35.full_attention_interval", 2)
    model.writer.add_ssm_conv_kernel(CONV_KERNEL)
    model.writer.add_ssm_inner_size(WIDTH)
    model.writer.add_ssm_state_size(HEAD_SIZE)
    model.writer.add_ssm_time_step_rank(HEADS)
    model.writer.add_ssm_group_count(HEADS)
    for recurrent, attention in zip(model.blocks[::2], model.blocks[1::2], strict=True):
        _add_delta_net(model, recurrent)
        _add_attention(model, attention, query_size=2 * WIDTH)  # each query carries a gate
        _add_head_norms(model, attention)
    for block in model.blocks:
        _add_feed_forward(model, block, norm="post_attention_norm")


def _add_delta_net(model: _Model, block: str) -> None:
    model.norm(f"{block}.attn_norm")
    model.linear(f"{block}.attn_qkv", 3 * WIDTH, WIDTH)
    model.linear(f"{block}.attn_gate", WIDTH, WIDTH)
    model.linear(f"{block}.ssm_conv1d", 3 * WIDTH, CONV_KERNEL)
    model.bias(f"{block}.ssm_dt", HEADS)
    model.add(f"{block}.ssm_a", -np.geomspace(0.005, 0.05, HEADS))
    model.linear(f"{block}.ssm_alpha", HEADS, WIDTH)
    model.linear(f"{block}.ssm_beta", HEADS, WIDTH)
    model.norm(f"{block}.ssm_norm", HEAD_SIZE)
    model.linear(f"{block}.ssm_out", WIDTH, WIDTH)


def _add_gpt2(model: _Model) -> None:
    _describe_transformer(model.writer, kv_heads=HEADS)
    model.writer.add_layer_norm_eps(NORM_EPSILON)
    model.embedding("position_embd", TRAINED_CONTEXT)
    model.bias("output_norm")
    for block in model.blocks:
        for norm in ("attn_norm", "ffn_norm"):
            model.norm(f"{block}.{norm}")
            model.bias(f"{block}.{norm}")
        for name, outputs, inputs, gain in (
            ("attn_qkv", 3 * WIDTH, WIDTH, 1.0),
            ("attn_output", WIDTH, WIDTH, 4.0),
            ("ffn_up", FEED_FORWARD, WIDTH, 1.0),
            ("ffn_down", WIDTH, FEED_FORWARD, 1.0),
        ):
            model.linear(f"{block}.{name}", outputs, inputs, gain)
            model.bias(f"{block}.{name}", outputs)


_RECIPES: dict[str, tuple[str, Callable[[_Model], None]]] = {
    "llama": ("llama", _add_llama),
    "sliding-window": ("gemma3", _add_gemma3),
    "per-layer-heads": ("gemma4", _add_gemma4),
    "experts": ("llama", _add_experts),
    "recurrent": ("mamba", _add_mamba),
    "hybrid": ("qwen35", _add_qwen35),
    "m-rope": ("qwen2vl", _add_qwen2vl),
    "absolute": ("gpt2", _add_gpt2),
}
KINDS = tuple(_RECIPES)
