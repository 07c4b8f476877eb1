"""Random-weight projectors for the tiny models, and pictures to show them."""

import base64
import io
from pathlib import Path

import gguf
import numpy as np
from PIL import Image

from tests.support.tiny_models import WIDTH

_INNER, _PATCH = 32, 4
# The side of a picture for the "gemma3" kind, which gives 64 tokens that see each other.
_SIDE = 64


def write_tiny_projector(path: Path, kind: str = "qwen2vl_merger", seed: int = 0) -> Path:
    """The usual kind gives a token for every 8 by 8 pixels, and no more than 4,096."""
    random, writer = np.random.default_rng(seed), gguf.GGUFWriter(path, "clip")

    def add(name, *shape, deviation=None):
        spread = deviation or np.prod(shape[1:]) ** -0.5
        writer.add_tensor(name, random.normal(0, spread, shape).astype(np.float32))

    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_image_size(_SIDE)
    writer.add_vision_patch_size(_PATCH)
    writer.add_vision_embedding_length(_INNER)
    writer.add_vision_feed_forward_length(2 * _INNER)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    add("v.patch_embd.weight", _INNER, 3, _PATCH, _PATCH)
    for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
        add(f"v.blk.0.{name}.weight", _INNER, _INNER)
        add(f"v.blk.0.{name}.bias", _INNER, deviation=0.01)
    add("v.blk.0.ffn_up.weight", 2 * _INNER, _INNER)
    add("v.blk.0.ffn_down.weight", _INNER, 2 * _INNER)
    for name in ("ln1", "ln2"):
        add(f"v.blk.0.{name}.weight", _INNER, deviation=1)
    if kind == "gemma3":
        writer.add_vision_projector_scale_factor(2)
        add("v.position_embd.weight", (_SIDE // _PATCH) ** 2, _INNER)
        add("mm.soft_emb_norm.weight", _INNER, deviation=1)
        add("mm.input_projection.weight", _INNER, WIDTH, deviation=_INNER**-0.5)
    else:
        add("v.patch_embd.weight.1", _INNER, 3, _PATCH, _PATCH)
        for name, outputs in (("mm.0", 4 * _INNER), ("mm.2", WIDTH)):
            add(f"{name}.weight", outputs, 4 * _INNER, deviation=0.15)
            add(f"{name}.bias", outputs, deviation=0.01)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def saved(image: Image.Image, form: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def noise(seed: int, width: int = 64, height: int = 64) -> bytes:
    """A PNG of coloured squares."""
    squares = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return saved(Image.fromarray(squares).resize((width, height), Image.Resampling.NEAREST))


def data_url(data: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(data: bytes) -> dict:
    return {"type": "image_url", "image_url": {"url": data_url(data)}}
