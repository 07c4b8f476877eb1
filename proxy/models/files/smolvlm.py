"""Take SmolVLM apart into its Llama and its projector, and describe the projector as a GGUF."""

from pathlib import Path
from typing import Literal

import gguf
from gguf import GGMLQuantizationType as TensorType
from gguf.utility import LocalTensor
from pydantic import BaseModel, PositiveFloat, PositiveInt

from tapster.proxy.models.files import checkpoint
from tapster.proxy.models.files.checkpoint import read_json
from tapster.proxy.models.files.llama_config import LlamaConfig, checked
from tapster.proxy.models.files.tensors import Shape, Tensor, check_sources, with_biases

Sources = dict[str, LocalTensor]

_VISION, _CONNECTOR = "model.vision_model", "model.connector.modality_projection.proj.weight"
_POSITIONS = f"{_VISION}.embeddings.position_embedding.weight"


class _Vision(BaseModel):
    """The defaults are those of transformers."""

    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _Config(BaseModel):
    text_config: LlamaConfig
    vision_config: _Vision
    scale_factor: PositiveInt = 2


class _Size(BaseModel):
    longest_edge: PositiveInt


class _Preprocessor(BaseModel):
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    size: _Size


def text_config(folder: Path) -> LlamaConfig:
    return checked(read_json(folder / checkpoint.CONFIG, _Config).text_config)


def split_sources(sources: Sources) -> tuple[Sources, Sources]:
    """The Llama's, under a Llama's names, and the projector's."""
    seeing = {name: s for name, s in sources.items() if name.startswith((_VISION, _CONNECTOR))}
    text = {name.replace("text_model.", ""): s for name, s in sources.items() if name not in seeing}
    return text, seeing


def describe(folder: Path) -> gguf.GGUFWriter:
    config = read_json(folder / checkpoint.CONFIG, _Config)
    preprocessor = read_json(folder / checkpoint.PREPROCESSOR_CONFIG, _Preprocessor)
    vision, writer = config.vision_config, gguf.GGUFWriter(None, "clip")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_image_size(vision.image_size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(preprocessor.image_mean)
    writer.add_vision_image_std(preprocessor.image_std)
    writer.add_vision_preproc_image_size(preprocessor.size.longest_edge)
    return writer


def plan_tensors(folder: Path, sources: Sources) -> list[Tensor]:
    config = read_json(folder / checkpoint.CONFIG, _Config)
    check_sources(sources, _expected_shapes(config), "SmolVLM")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.vision_config.num_hidden_layers)
    return [
        Tensor(
            str(names.get_name(name, try_suffixes=(".weight", ".bias"))),
            source,
            matrix_type=TensorType.F32 if name == _POSITIONS else TensorType.F16,
        )
        for name, source in sources.items()
    ]


def _expected_shapes(config: _Config) -> dict[str, Shape]:
    vision = config.vision_config
    width, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
    layer: dict[str, Shape] = {
        **{f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")},
        "layer_norm1": (width,),
        "layer_norm2": (width,),
        "mlp.fc1": (inner, width),
        "mlp.fc2": (width, inner),
    }
    weights = {
        f"{_VISION}.encoder.layers.{index}.{name}": shape
        for index in range(vision.num_hidden_layers)
        for name, shape in layer.items()
    }
    weights[f"{_VISION}.embeddings.patch_embedding"] = (width, 3, patch, patch)
    weights[f"{_VISION}.post_layernorm"] = (width,)
    return with_biases(weights) | {
        _POSITIONS: ((vision.image_size // patch) ** 2, width),
        _CONNECTOR: (config.text_config.hidden_size, width * config.scale_factor**2),
    }
