"""A random hybrid model with an MTP head whose guesses can be foretold."""

from pathlib import Path

import numpy as np

from tests.support import tiny_models as tiny

# Sharp enough for the head to be confident.
_LOGIT_SPREAD = 12


def write_model_with_head(path: Path, *, reads_state: bool) -> Path:
    """The head passes one of its two inputs straight to the output: the token, or the hidden state."""
    model = tiny._Model("qwen35", path, tiny.LAYERS, 0)
    model.writer.add_context_length(tiny.TRAINED_CONTEXT)
    model.writer.add_embedding_length(tiny.WIDTH)
    model.writer.add_block_count(tiny.LAYERS + 1)
    model.writer.add_uint32("qwen35.nextn_predict_layers", 1)
    tiny.add_byte_vocabulary(model.writer)
    # Large, so that the last token alone often decides the next.
    model.embedding("token_embd", tiny.VOCAB_SIZE, 6)
    tiny._add_qwen35(model)
    head, width = f"blk.{tiny.LAYERS}", tiny.WIDTH
    for norm in ("attn_norm", "post_attention_norm", "nextn.enorm", "nextn.hnorm"):
        model.norm(f"{head}.{norm}")
    tiny._add_head_norms(model, head)
    sizes = {"attn_q": 2 * width, "attn_k": tiny.HEAD_SIZE, "attn_v": tiny.HEAD_SIZE}
    for name in (*sizes, "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        model.linear(f"{head}.{name}", sizes.get(name, width), width, gain=0)
    model.add(f"{head}.nextn.eh_proj.weight", np.eye(width, 2 * width, width * reads_state))
    model.norm("output_norm")
    model.linear("output", tiny.VOCAB_SIZE, width, _LOGIT_SPREAD)
    model.save()
    return path
