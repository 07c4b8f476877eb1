"""A model of full size with no weights in it: a sparse file that llama.cpp can measure."""

import math
import os
from pathlib import Path

import gguf
import numpy as np

from tests.support.tiny_models import VOCAB_SIZE, add_byte_vocabulary, describe_gemma4


def write_gemma4_26b(path: Path) -> Path:
    """The shapes of Gemma 4 26B-A4B at Q4_0, but with a vocabulary of bytes."""
    width, heads, dense, experts, expert = 2816, 16, 2112, 128, 704
    slides = [layer % 6 != 5 for layer in range(30)]
    writer = gguf.GGUFWriter(path, "gemma4")
    writer.add_context_length(262_144)
    writer.add_embedding_length(width)
    writer.add_block_count(len(slides))
    writer.add_feed_forward_length(dense)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(expert)
    describe_gemma4(writer, slides, heads, (8, 2), (256, 512), 1024)
    add_byte_vocabulary(writer)
    shapes = {
        "token_embd.weight": (VOCAB_SIZE, width),
        "output_norm.weight": (width,),
        "rope_freqs.weight": (256,),
    }
    for layer, is_sliding in enumerate(slides):
        head, kv_heads = (256, 8) if is_sliding else (512, 2)
        norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")  # fmt: skip
        own = dict.fromkeys(norms, (width,)) | dict.fromkeys(
            ("attn_q_norm", "attn_k_norm"), (head,)
        )
        own |= dict.fromkeys(("attn_k", "attn_v"), (kv_heads * head, width))
        own |= dict.fromkeys(("ffn_gate", "ffn_up"), (dense, width))
        own |= {
            "attn_q": (heads * head, width),
            "attn_output": (width, heads * head),
            "ffn_down": (width, dense),
            "ffn_gate_inp": (experts, width),
            "ffn_gate_up_exps": (experts, 2 * expert, width),
            "ffn_down_exps": (experts, width, expert),
        }
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in own.items()}
        shapes[f"blk.{layer}.ffn_gate_inp.scale"] = (width,)
    size = 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType["F32" if len(shape) == 1 else "Q4_0"]
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, byte_shape, np.dtype("uint8"), math.prod(byte_shape), kind)
        size += math.prod(byte_shape) + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size)
    return path
