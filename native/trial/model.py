"""A tiny model with weights in the usual quantisations, and the logits that it must give."""

from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens
from tapster.native.libllama.library import api

Floats = NDArray[np.float32]

LAYERS = 2
# The K quants come in blocks of 256. It is also the size of the vocabulary.
WIDTH = 256
_HEADS, _HEAD_SIZE, _EXPERTS = 2, 128, 2
_ROPE_BASE, _EPSILON = 10_000.0, 1e-5
_TYPES = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL", "F16")
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_FEED_FORWARD = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def _quantised(values: Floats, kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    data = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    api.ggml_quantize_chunk(kind, values.ctypes.data, data.ctypes.data, 0, WIDTH, WIDTH, None)
    return data


class TrialModel:
    """A Llama with experts, since they have kernels of their own. Each token uses all of them."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._stored: dict[str, tuple[NDArray[np.uint8], gguf.GGMLQuantizationType]] = {}
        # Unpacked by NumPy, so that they owe nothing to the build.
        self.weights: dict[str, Floats] = {}
        matrix = self._normal(WIDTH, WIDTH)
        kinds = [gguf.GGMLQuantizationType[name] for name in _TYPES]
        packed = {kind: _quantised(matrix, kind) for kind in kinds}
        for names, shape in ((_ATTENTION, (WIDTH,)), (_FEED_FORWARD, (_EXPERTS, WIDTH))):
            places = (f"blk.{layer}.{name}" for layer in range(LAYERS) for name in names)
            for place, kind in zip(places, cycle(kinds)):
                # Quantising is slow, so each matrix is a draw from the rows of one.
                self._add(place, packed[kind][self._random.integers(WIDTH, size=shape)], kind)
        for layer in range(LAYERS):
            self._add_floats(f"blk.{layer}.ffn_gate_inp", self._normal(_EXPERTS, WIDTH))
            for norm in ("attn_norm", "ffn_norm"):
                self._add_floats(f"blk.{layer}.{norm}", np.ones(WIDTH, np.float32))
        self._add_floats("token_embd", self._normal(WIDTH, WIDTH) * 8)
        self._add_floats("output_norm", np.ones(WIDTH, np.float32))
        self._add_floats("output", self._normal(WIDTH, WIDTH))

    def _normal(self, *shape: int) -> Floats:
        return self._random.normal(0, WIDTH**-0.5, shape).astype(np.float32)

    def _add(self, name: str, data: NDArray[np.uint8], kind: gguf.GGMLQuantizationType) -> None:
        self._stored[name] = data, kind
        self.weights[name] = gguf.dequantize(data, kind)

    def _add_floats(self, name: str, values: Floats) -> None:
        self._add(name, values.view(np.uint8), gguf.GGMLQuantizationType.F32)

    def write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_block_count(LAYERS)
        writer.add_context_length(WIDTH)
        writer.add_embedding_length(WIDTH)
        writer.add_feed_forward_length(WIDTH)
        writer.add_head_count(_HEADS)
        writer.add_expert_count(_EXPERTS)
        writer.add_expert_used_count(_EXPERTS)
        writer.add_layer_norm_rms_eps(_EPSILON)
        writer.add_rope_freq_base(_ROPE_BASE)
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(WIDTH)
        for name, (data, kind) in self._stored.items():
            writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def logits(self, tokens: Tokens) -> Floats:
        """After each token."""
        state = self.weights["token_embd"][tokens]
        for layer in range(LAYERS):
            state = state + self._attend(_normed(state), f"blk.{layer}")
            state = state + self._feed_forward(_normed(state), f"blk.{layer}")
        return _times(_normed(state), self.weights["output"])

    def _attend(self, state: Floats, block: str) -> Floats:
        *inputs, output = (self.weights[f"{block}.{name}"] for name in _ATTENTION)
        queries, keys, values = (
            _times(state, matrix).reshape(-1, _HEADS, _HEAD_SIZE) for matrix in inputs
        )
        scores = np.einsum("qhd,khd->hqk", _rotated(queries), _rotated(keys)) / _HEAD_SIZE**0.5
        shares = _softmax(np.where(np.tri(len(state), dtype=bool), scores, -np.inf))
        return _times(np.einsum("hqk,khd->qhd", shares, values).reshape(-1, WIDTH), output)

    def _feed_forward(self, state: Floats, block: str) -> Floats:
        shares = _softmax(_times(state, self.weights[f"{block}.ffn_gate_inp"]))
        result = np.zeros_like(state)
        for expert in range(_EXPERTS):
            gate, up, down = (self.weights[f"{block}.{name}"][expert] for name in _FEED_FORWARD)
            opening = _times(state, gate)
            inner = opening / (1 + np.exp(-opening)) * _times(state, up)
            result += shares[:, expert, None] * _times(inner, down)
        return result


def _times(rows: Floats, matrix: Floats) -> Floats:
    # Not BLAS, whose threads would spin on while llama.cpp's need the cores.
    return np.asarray(np.einsum("ti,oi->to", rows, matrix), np.float32)


def _normed(state: Floats) -> Floats:
    return np.asarray(state / np.sqrt((state**2).mean(-1, keepdims=True) + _EPSILON), np.float32)


def _softmax(scores: Floats) -> Floats:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True), np.float32)


def _rotated(heads: Floats) -> Floats:
    """RoPE turns each pair of neighbours, here as one complex number."""
    speeds = _ROPE_BASE ** -(np.arange(0, _HEAD_SIZE, 2) / _HEAD_SIZE)
    turns = np.exp(1j * np.outer(np.arange(len(heads)), speeds)).astype(np.complex64)
    return np.asarray((heads.view(np.complex64) * turns[:, None]).view(np.float32))
