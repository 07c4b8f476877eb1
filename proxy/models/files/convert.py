"""Convert a safetensors checkpoint to a GGUF: a Llama, a BERT, or SmolVLM with its projector."""

import math
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from tapster.native.errors import StartupError
from tapster.native.replacing import move_into_place
from tapster.proxy.models.files import bert, checkpoint, smolvlm
from tapster.proxy.models.files.conversions import SCRATCH_PREFIX, projector_of
from tapster.proxy.models.files.llama_config import LlamaConfig, read_config
from tapster.proxy.models.files.tensors import Tensor, plan_tensors, read_headers
from tapster.proxy.models.files.vocabulary import add_vocabulary

Computed = dict[str, NDArray[np.float32]]


def convert_to_gguf(folder: Path, target: Path, layers: int | None = None) -> None:
    """Write `target` whole or not at all. With few `layers` it is fast and talks nonsense."""
    try:
        match checkpoint.family(folder):
            case "bert":
                _write_whole(target, bert.describe(folder), bert.plan_tensors(folder))
            case "smolvlm":
                text, seeing = smolvlm.split_sources(read_headers(folder))
                # First, so that no model is ever there without it.
                projector = smolvlm.describe(folder), smolvlm.plan_tensors(folder, seeing)
                _write_whole(projector_of(target), *projector)
                _convert_llama(folder, target, smolvlm.text_config(folder), text, layers)
            case "llama":
                _convert_llama(folder, target, read_config(folder), read_headers(folder), layers)
    except OSError as error:
        raise StartupError(
            f"Could not convert {folder} to {target}: {error}. "
            "Check the free disk space and the folders' permissions."
        ) from error


def check_convertible(folder: Path) -> None:
    """Refuse what can be refused without the weights."""
    match checkpoint.family(folder):
        case "bert":
            bert.describe(folder)
        case "smolvlm":
            smolvlm.describe(folder)
            _describe(folder, smolvlm.text_config(folder), layers=1)
        case "llama":
            _describe(folder, read_config(folder), layers=1)


def _convert_llama(
    folder: Path,
    target: Path,
    config: LlamaConfig,
    sources: dict[str, LocalTensor],
    layers: int | None,
) -> None:
    kept = min(layers or config.num_hidden_layers, config.num_hidden_layers)
    writer, tensors = _describe(folder, config, kept), plan_tensors(sources, config, kept)
    is_llama3 = config.rope.rope_type == "llama3"
    computed = {"rope_freqs.weight": _llama3_divisors(config)} if is_llama3 else {}
    _write_whole(target, writer, tensors, computed)


def _describe(folder: Path, config: LlamaConfig, layers: int) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope.rope_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope.rope_type))
        writer.add_rope_scaling_factor(config.rope_factor)
    if config.rope.rope_type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(config.unscaled_context)
    add_vocabulary(writer, folder, config)
    return writer


def _write_whole(
    target: Path, writer: gguf.GGUFWriter, tensors: list[Tensor], computed: Computed | None = None
) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=target.parent) as scratch:
        partial = Path(scratch, "partial")
        with closing(writer):
            _write(writer, partial, tensors, computed or {})
        move_into_place(partial, target)


def _write(writer: gguf.GGUFWriter, path: Path, tensors: list[Tensor], computed: Computed) -> None:
    # Declaring every tensor first lets the data stream out, one tensor in memory at a time.
    for name, data in computed.items():
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes)
    for tensor in tensors:
        shape = tensor.byte_shape
        writer.add_tensor_info(tensor.name, shape, np.dtype("uint8"), math.prod(shape), tensor.type)
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data in computed.values():
        writer.write_tensor_data(data)
    for tensor in tensors:
        writer.write_tensor_data(tensor.encode())


def _llama3_divisors(config: LlamaConfig) -> NDArray[np.float32]:
    """What each RoPE frequency is divided by: slow ones by the factor, fast ones by one."""
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = frequencies * config.unscaled_context / (2 * math.pi)
    band = [config.rope.low_freq_factor, config.rope.high_freq_factor]
    return np.asarray(1 / np.interp(turns, band, [1 / config.rope_factor, 1]), np.float32)


def _main(folder: str, target: str | None = None) -> None:
    """Convert, or with no target only check. A refusal goes to stdout, for the parent to raise."""
    try:
        if target is None:
            check_convertible(Path(folder))
        else:
            convert_to_gguf(Path(folder), Path(target))
    except StartupError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
