"""A Llama's config.json, narrowed to what llama.cpp computes in the same way."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from tapster.proxy.models.files.checkpoint import CONFIG, CannotConvert, read_json

_ARCHITECTURES = {"LlamaForCausalLM", "LLaMAForCausalLM"}


class Rope(BaseModel):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # llama.cpp's Llama has these fixed, so any other value is refused.
    partial_rotary_factor: Literal[1] | None = None
    beta_fast: Literal[32] | None = None
    beta_slow: Literal[1] | None = None
    truncate: Literal[True] = True
    attention_factor: None = None
    mscale: None = None
    mscale_all_dim: None = None


class _Architecture(BaseModel):
    architectures: list[str] | None = None
    auto_map: dict[str, Any] = {}
    quantization_config: dict[str, Any] | None = None


class LlamaConfig(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    # Fixed in llama.cpp, as above.
    hidden_act: Literal["silu", "swish"] = "silu"
    partial_rotary_factor: Literal[1] | None = None
    rope_interleaved: Literal[False] = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope.model_validate({})

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def rope_factor(self) -> float:
        return self.rope.factor or 1.0

    @property
    def unscaled_context(self) -> int:
        return self.rope.original_max_position_embeddings or self.max_position_embeddings


def read_config(folder: Path) -> LlamaConfig:
    _check_architecture(read_json(folder / CONFIG, _Architecture))
    return checked(read_json(folder / CONFIG, LlamaConfig))


def checked(config: LlamaConfig) -> LlamaConfig:
    rope = config.rope
    if rope.rope_type not in ("default", "linear", "yarn", "llama3"):
        raise CannotConvert(f'its RoPE scaling is "{rope.rope_type}"')
    if rope.rope_type != "default" and rope.factor is None:
        raise CannotConvert("its RoPE scaling has no factor")
    if config.head_size % 2 or config.num_attention_heads % config.kv_heads:
        raise CannotConvert("its attention heads do not divide evenly")
    return config


def _check_architecture(stated: _Architecture) -> None:
    if not _ARCHITECTURES.intersection(stated.architectures or []):
        found = ", ".join(stated.architectures or ["not stated"])
        raise CannotConvert(
            f"its architecture is {found}, and only LlamaForCausalLM, BERT and SmolVLM are "
            "converted"
        )
    if "AutoModelForCausalLM" in stated.auto_map:
        raise CannotConvert("it runs on code of its own")
    if stated.quantization_config:
        raise CannotConvert("its weights are already quantised for another engine")
