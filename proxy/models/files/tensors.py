"""Safetensors weights as GGUF tensors, read one at a time, and those that a Llama has."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from tapster.native.errors import StartupError
from tapster.proxy.models.files.checkpoint import CannotConvert, weight_files
from tapster.proxy.models.files.llama_config import LlamaConfig

Shape = tuple[int, ...]

_SOURCE_TYPES = {"BF16": TensorType.BF16, "F16": TensorType.F16, "F32": TensorType.F32}
_OUTPUT = "lm_head.weight"
_VALUES_PER_SLICE = 1 << 20
_F16_MAX = 65504.0


@dataclass(frozen=True)
class Tensor:
    name: str
    source: LocalTensor
    rotary_heads: int | None = None
    # What a matrix is stored as, if its width allows.
    matrix_type: TensorType = TensorType.Q8_0
    # Only the first rows, if not all.
    rows: int | None = None

    @property
    def shape(self) -> Shape:
        rows, *rest = self.source.shape
        return (self.rows or rows, *rest)

    @property
    def type(self) -> TensorType:
        if len(self.shape) != 2:
            return TensorType.F32
        block_size, _ = gguf.GGML_QUANT_SIZES[self.matrix_type]
        return TensorType.F16 if self.shape[-1] % block_size else self.matrix_type

    @property
    def byte_shape(self) -> Shape:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)

    def encode(self) -> NDArray[Any]:
        if self.type is TensorType.F32:
            data = self._read_rows(0, math.prod(self.shape[:-1])).reshape(self.shape)
        else:
            data = self._quantize()
        if self.rotary_heads is None:
            return data
        # The checkpoint rotates the two halves of a head; llama.cpp rotates neighbours.
        order = np.arange(len(data)).reshape(self.rotary_heads, 2, -1).swapaxes(1, 2)
        return data[order.ravel()]

    def _quantize(self) -> NDArray[Any]:
        # In slices, as float copies of an embedding table would take gigabytes.
        rows, width = self.shape
        step = max(1, _VALUES_PER_SLICE // width)
        data = np.empty(self.byte_shape, np.uint8)
        for start in range(0, rows, step):
            values = self._read_rows(start, min(step, rows - start))
            data[start : start + step] = gguf.quantize(values, self.type).view(np.uint8)
        return data

    def _read_rows(self, start: int, count: int) -> NDArray[Any]:
        kind = _SOURCE_TYPES[self.source.dtype]
        (row_bytes,) = gguf.quant_shape_to_byte_shape(self.source.shape[-1:], kind)
        place = self.source.data_range
        offset = place.offset + start * row_bytes
        raw = np.fromfile(place.filename, np.uint8, count * row_bytes, offset=offset)
        if raw.size < count * row_bytes:
            raise _damaged(place.filename)
        values = gguf.dequantize(raw.reshape(count, row_bytes), kind)
        if not np.abs(values).max() <= _F16_MAX:  # written so that NaN fails too
            raise CannotConvert(f"{self.name} holds values that are out of range")
        return values


def plan_tensors(sources: dict[str, LocalTensor], config: LlamaConfig, layers: int) -> list[Tensor]:
    """The tensors of the first `layers` layers, once the whole checkpoint fits its config."""
    shapes = _expected_shapes(config)
    if config.tie_word_embeddings and _OUTPUT not in sources:
        del shapes[_OUTPUT]  # llama.cpp then reuses the embeddings
    check_sources(sources, shapes, "a Llama")

    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.kv_heads}
    return [
        Tensor(gguf_name, sources[name], heads.get(name.split(".")[-2]))
        for name in shapes
        if (gguf_name := gguf_names.get_name(name, try_suffixes=(".weight", ".bias")))
    ]


def read_headers(folder: Path) -> dict[str, LocalTensor]:
    sources: dict[str, LocalTensor] = {}
    for name in weight_files(folder):
        if not (folder / name).is_file():
            raise CannotConvert(f"{name} is missing")
        try:
            sources.update(SafetensorsLocal(folder / name).tensors)
        except (ValueError, KeyError) as error:
            raise _damaged(folder / name) from error
    # Old checkpoints store the RoPE frequencies, which follow from the config.
    return {k: v for k, v in sources.items() if not k.endswith("rotary_emb.inv_freq")}


def _expected_shapes(config: LlamaConfig) -> dict[str, Shape]:
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.kv_heads * config.head_size
    projections = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes: dict[str, Shape] = {"model.embed_tokens.weight": (config.vocab_size, width)}
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        shapes[f"{layer}.input_layernorm.weight"] = (width,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (width,)
        for name, shape in projections.items():
            shapes[f"{layer}.{name}.weight"] = shape
            if config.mlp_bias if name.startswith("mlp") else config.attention_bias:
                shapes[f"{layer}.{name}.bias"] = shape[:1]
    return shapes | {"model.norm.weight": (width,), _OUTPUT: (config.vocab_size, width)}


def check_sources(sources: dict[str, LocalTensor], shapes: dict[str, Shape], kind: str) -> None:
    if extra := sources.keys() - shapes.keys():
        raise CannotConvert(f"it has a tensor that {kind} does not, {min(extra)}")
    if missing := shapes.keys() - sources.keys():
        raise CannotConvert(f"it lacks the tensor {min(missing)}")
    for name, source in sources.items():
        if source.dtype not in _SOURCE_TYPES:
            raise CannotConvert(f"{name} is stored as {source.dtype}")
        if source.shape != shapes[name]:
            raise CannotConvert(f"{name} has the shape {source.shape}, not {shapes[name]}")


def with_biases(weights: dict[str, Shape]) -> dict[str, Shape]:
    return {
        f"{name}.{part}": shape if part == "weight" else shape[:1]
        for name, shape in weights.items()
        for part in ("weight", "bias")
    }


def _damaged(path: Path) -> StartupError:
    return StartupError(f"{path} is damaged or incomplete. Delete it and download it again.")
