"""A model with a real tokenizer that says what a test tells it to.

Attention and feed-forward weights are zero, so the next token depends on the last alone: each
scripted token embeds as its own axis, and the output matrix maps that axis to its successor.
"""

import struct
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np

from tests.support.llama_source import llama_source

TRAINED_CONTEXT = 8192
HEAD_SIZE = 32
WINNING_LOGIT = 40.0
UNSCRIPTED_AXIS = 0

_HEADER = struct.Struct("<4sIQQ")  # magic, version, tensor count, field count
_FIELD_COUNT_OFFSET = _HEADER.size - 8
_SCALAR_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def write_scripted_model(
    vocab: str,
    scripts: list[list[int]],
    path: Path,
    chat_template: str | None = None,
    *,
    add_bos: bool | None = None,
    sampling: dict | None = None,
) -> Path:
    """In each script a token is followed by the next; any other token is followed by EOS."""
    successors = _successors(scripts)
    tokenizer = read_tokenizer(llama_source() / "models" / f"ggml-vocab-{vocab}.gguf")
    # A field ends with its value; an array's length follows its two type codes.
    (eos,) = struct.unpack("<I", tokenizer[gguf.Keys.Tokenizer.EOS_ID][-4:])
    vocab_size = vocabulary_size(tokenizer)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(f"scripted-{vocab}")
    if chat_template is not None:
        writer.add_chat_template(chat_template)
    if add_bos is not None:
        writer.add_add_bos_token(add_bos)
    for key, value in (sampling or {}).items():
        writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
    _add_network(writer, successors, vocab_size, eos)
    save_with_fields(
        writer, [field for key, field in tokenizer.items() if key not in writer.kv_data[0]]
    )
    return path


def write_babbling_model(path: Path) -> Path:
    """It writes random words, and never ends its reply."""
    tokenizer = read_tokenizer(llama_source() / "models/ggml-vocab-llama-spm.gguf")
    size, first_word, chance = 32000, 259, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    _add_empty_layer(writer, heads=1)
    embeddings, outputs = chance.normal(size=(2, size, HEAD_SIZE)).astype(np.float32)
    # Every token leans along the first axis, away from the control and byte tokens.
    embeddings[:, 0], outputs[:, 0], outputs[:first_word, 0] = 4, 0, -20
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", 0.3 * outputs)
    save_with_fields(
        writer, [field for key, field in tokenizer.items() if key not in writer.kv_data[0]]
    )
    return path


def _successors(scripts: list[list[int]]) -> dict[int, int]:
    successors: dict[int, int] = {}
    for script in scripts:
        for token, successor in pairwise(script):
            if successors.setdefault(token, successor) != successor:
                raise ValueError(
                    f"Token {token} is followed by both {successors[token]} and {successor}. "
                    "The model sees one token only, so reword a script."
                )
    return successors


def _add_network(
    writer: gguf.GGUFWriter, successors: dict[int, int], vocab_size: int, eos: int
) -> None:
    heads = len(successors) // HEAD_SIZE + 1
    width = heads * HEAD_SIZE
    _add_empty_layer(writer, heads)

    axes = np.eye(width, dtype=np.float32)
    weight = WINNING_LOGIT / width**0.5  # RMS norm stretches an axis to the root of the width
    embeddings = {}
    outputs = {eos: weight * axes[UNSCRIPTED_AXIS]}
    for axis, (token, successor) in enumerate(successors.items(), start=UNSCRIPTED_AXIS + 1):
        embeddings[token] = axes[axis]
        outputs[successor] = outputs.get(successor, 0) + weight * axes[axis]
    _add_table(writer, "token_embd", vocab_size, embeddings, default=axes[UNSCRIPTED_AXIS])
    _add_table(writer, "output", vocab_size, outputs, default=np.zeros(width, np.float32))


def _add_empty_layer(writer: gguf.GGUFWriter, heads: int) -> None:
    width = heads * HEAD_SIZE
    writer.add_context_length(TRAINED_CONTEXT)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(width)
    writer.add_head_count(heads)
    writer.add_layer_norm_rms_eps(1e-6)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((width, width), np.float32))


def _add_table(
    writer: gguf.GGUFWriter, name: str, size: int, rows: dict[int, np.ndarray], default: np.ndarray
) -> None:
    # With a row for every token these tables are most of the file, so they are quantized.
    q8 = gguf.GGMLQuantizationType.Q8_0
    table = np.tile(gguf.quantize(default, q8), (size, 1))
    for token, row in rows.items():
        table[token] = gguf.quantize(row, q8)
    writer.add_tensor(f"{name}.weight", table, raw_dtype=q8)


def read_tokenizer(path: Path) -> dict[str, bytes]:
    """The tokenizer's fields, still encoded: `gguf` takes many seconds to decode a large one."""
    data = path.read_bytes()
    *_, field_count = _HEADER.unpack_from(data)
    fields, start = {}, _HEADER.size
    for _ in range(field_count):
        key_end = _skip_value(data, start, gguf.GGUFValueType.STRING)
        (value_type,) = struct.unpack_from("<I", data, key_end)
        end = _skip_value(data, key_end + 4, value_type)
        key = data[start + 8 : key_end].decode()
        if key.startswith("tokenizer.ggml."):
            fields[key] = data[start:end]
        start = end
    return fields


def vocabulary_size(tokenizer: dict[str, bytes]) -> int:
    key = gguf.Keys.Tokenizer.LIST
    return struct.unpack_from("<Q", tokenizer[key], 8 + len(key) + 8)[0]


def _skip_value(data: bytes, offset: int, value_type: int) -> int:
    count = 1
    if value_type == gguf.GGUFValueType.ARRAY:
        value_type, count = struct.unpack_from("<IQ", data, offset)
        offset += 12
    if value_type != gguf.GGUFValueType.STRING:
        return offset + count * _SCALAR_SIZES[value_type]
    for _ in range(count):
        offset += 8 + struct.unpack_from("<Q", data, offset)[0]
    return offset


def write_fields(writer: gguf.GGUFWriter, encoded_fields: list[bytes]) -> None:
    writer.write_header_to_file()
    assert writer.fout is not None
    (file,) = writer.fout
    # The writer takes no encoded fields, so they go in behind its header, which must count them.
    file.seek(_FIELD_COUNT_OFFSET)
    file.write(struct.pack("<Q", len(writer.kv_data[0]) + len(encoded_fields)))
    file.writelines(encoded_fields)
    writer.write_kv_data_to_file()


def save_with_fields(writer: gguf.GGUFWriter, encoded_fields: list[bytes]) -> None:
    write_fields(writer, encoded_fields)
    writer.write_tensors_to_file()
    writer.close()
