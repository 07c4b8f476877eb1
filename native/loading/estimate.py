"""Works out from a model's file the most that a placement can take, where llama.cpp cannot say."""

import re
from collections import Counter
from pathlib import Path

from tapster.native.libllama.model import Model
from tapster.native.loading.split_files import parts_of
from tapster.native.memory import MIB, Buffers, MemoryUse, Placement
from tapster.native.settings import ModelSettings

# For a step of 512 tokens, and each token of context without flash attention.
_COMPUTE, _STEP, _SCORE_BYTES = 1024 * MIB, 512, 4


class Estimate:
    """It takes every window for the whole context, and every quantised cache for f16."""

    def __init__(self, path: Path, outline: Model, settings: ModelSettings) -> None:
        # Imported late, as it is slow to load.
        import gguf

        self._blocks, self._settings = outline.number("block_count") or 1, settings
        self._heads = outline.number("attention.head_count") or 0
        self._dense, self._experts, key_widths = Counter[int](), Counter[int](), dict[int, int]()
        for part in parts_of(path.name):
            for tensor in gguf.GGUFReader(path.with_name(part)).tensors:
                block = re.match(r"blk\.(\d+)\.", tensor.name)
                layer = min(int(block[1]), self._blocks) if block else self._blocks
                (self._experts if "_exps" in tensor.name else self._dense)[layer] += tensor.n_bytes
                if tensor.name.endswith(".attn_k.weight"):
                    key_widths[layer] = int(tensor.shape[-1])
        size = 4 if "f32" in (settings.cache_type_k, settings.cache_type_v) else 2
        widest = outline.number("embedding_length") or 0
        self._cell = [2 * size * key_widths.get(n, widest) for n in range(self._blocks)] + [0]

    def measure(self, placement: Placement) -> MemoryUse:
        owners = [gpu for gpu, count in enumerate(placement.layers) for _ in range(count)]
        owners = [-1] * (self._blocks + 1 - len(owners)) + owners
        scores = self._heads * placement.context * _STEP * _SCORE_BYTES
        compute = _COMPUTE + scores * (self._settings.flash_attn == "off")
        compute = compute * max(_STEP, self._settings.ubatch_size) // _STEP
        # The last stands for RAM.
        used = [Buffers(compute=compute * bool(count)) for count in (*placement.layers, 1)]
        for layer, owner in enumerate(owners):
            used[owner] += Buffers(
                self._dense[layer], self._cell[layer] * (placement.context + _STEP)
            )
            used[-1 if layer in placement.cpu_experts else owner] += Buffers(self._experts[layer])
        return MemoryUse(tuple(used[:-1]), used[-1])
