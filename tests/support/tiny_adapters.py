"""Random LoRA adapters for the tiny models."""

from pathlib import Path

import gguf
import numpy as np

_RANK = 4
_ADAPTED = ("attn_k.weight", "attn_v.weight", "ffn_up.weight", "ssm_in.weight")


def _adapted(model: Path, seed: int):
    """Each adapted tensor's name, with the two factors of its change."""
    random = np.random.default_rng(seed)
    for tensor in gguf.GGUFReader(model).tensors:
        if tensor.name.endswith(_ADAPTED):
            outputs, inputs = tensor.data.shape
            down = random.normal(0, inputs**-0.5, (_RANK, inputs))
            yield tensor.name, down, random.normal(0, 0.4, (outputs, _RANK))


def write_tiny_adapter(model: Path, path: Path, seed: int) -> Path:
    architecture = gguf.GGUFReader(model).fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, _RANK)
    for name, down, up in _adapted(model, seed):
        writer.add_tensor(f"{name}.lora_a", down.astype(np.float32))
        writer.add_tensor(f"{name}.lora_b", up.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_merged_model(model: Path, path: Path, seed: int, scale: float) -> Path:
    """The model with that seed's adapter added to its weights, which is what an adapter means."""
    path.write_bytes(model.read_bytes())
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    for name, down, up in _adapted(model, seed):
        tensors[name][...] += scale * up @ down
    return path
