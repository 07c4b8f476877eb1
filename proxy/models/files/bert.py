"""Describe a BERT embedding model or cross-encoder in a GGUF's terms."""

from pathlib import Path
from typing import Literal

import gguf
from gguf import GGMLQuantizationType as TensorType
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, RootModel

from tapster.proxy.models.files import checkpoint
from tapster.proxy.models.files.checkpoint import CannotConvert, read_json
from tapster.proxy.models.files.tensors import (
    Shape,
    Tensor,
    check_sources,
    read_headers,
    with_biases,
)
from tapster.proxy.models.files.tokenizer_files import AddedToken

# llama.cpp's own converter drops the pooler, without which a cross-encoder's scores are wrong.
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_POSITIONS = "embeddings.position_embeddings.weight"
# ggml adds these to other rows, which it does only in full precision.
_ADDED = (_POSITIONS, "embeddings.token_type_embeddings.weight")
_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS = {
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
}


class _Config(BaseModel):
    architectures: list[str]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    # llama.cpp's BERT has these fixed, so any other value is refused.
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    auto_map: None = None

    @property
    def scores(self) -> bool:
        return "BertForSequenceClassification" in self.architectures


class _WordPiece(BaseModel):
    type: Literal["WordPiece"] = "WordPiece"
    vocab: dict[str, NonNegativeInt]
    continuing_subword_prefix: Literal["##"]


class _Normalizer(BaseModel):
    type: Literal["BertNormalizer"]
    lowercase: bool = True
    strip_accents: bool | None = None


class _Tokenizer(BaseModel):
    model: _WordPiece
    normalizer: _Normalizer
    added_tokens: list[AddedToken] = []


class _Module(BaseModel):
    type: str


class _SentenceConfig(BaseModel):
    max_seq_length: PositiveInt | None = None


def _context(folder: Path, config: _Config) -> int:
    """sentence-transformers reads no more of a text than the model was tuned on."""
    file = folder / checkpoint.SENTENCE_CONFIG
    tuned = read_json(file, _SentenceConfig).max_seq_length if file.is_file() else None
    return min(config.max_position_embeddings, tuned or config.max_position_embeddings)


def _pooling(folder: Path) -> gguf.PoolingType:
    if not (folder / checkpoint.MODULES).is_file():
        return gguf.PoolingType.NONE
    for module in read_json(folder / checkpoint.MODULES, RootModel[list[_Module]]).root:
        if (name := module.type.rpartition(".")[2]) not in _MODULES:
            raise CannotConvert(f"it has a {name} module after its BERT")
    stated = read_json(folder / checkpoint.POOLING_CONFIG, RootModel[dict[str, object]]).root
    modes = [
        key.removeprefix("pooling_mode_") if value is True else str(value)
        for key, value in stated.items()
        if key.startswith("pooling_mode") and value
    ]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise CannotConvert(f"it pools by {' and '.join(modes) or 'nothing'}")
    return _POOLINGS[modes[0]]


def describe(folder: Path) -> gguf.GGUFWriter:
    config = read_json(folder / checkpoint.CONFIG, _Config)
    writer = gguf.GGUFWriter(None, "bert")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(_context(folder, config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if config.scores else _pooling(folder))
    writer.add_token_type_count(config.type_vocab_size)
    _add_vocabulary(writer, read_json(folder / checkpoint.TOKENIZER, _Tokenizer), config.vocab_size)
    return writer


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: _Tokenizer, size: int) -> None:
    ids, normalizer = tokenizer.model.vocab, tokenizer.normalizer
    if max(ids.values(), default=0) >= size or not ids.keys() >= {"[CLS]", "[SEP]", "[UNK]"}:
        raise CannotConvert("its tokenizer is not a BERT's")
    special = {token.content for token in tokenizer.added_tokens if token.special}
    tokens = [f"[UNUSED_ROW_{index}]" for index in range(size)]
    types = [gguf.TokenType.UNUSED] * size
    for text, index in ids.items():
        # llama.cpp marks the start of a word, where BERT marks what goes on with one.
        spelled = text[2:] if text.startswith("##") and len(text) > 2 else f"\u2581{text}"
        tokens[index] = text if text in special else spelled
        types[index] = gguf.TokenType.CONTROL if text in special else gguf.TokenType.NORMAL
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_eos_token_id(ids["[SEP]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", normalizer.lowercase)
    if normalizer.strip_accents is not None:
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", normalizer.strip_accents)


def plan_tensors(folder: Path) -> list[Tensor]:
    config = read_json(folder / checkpoint.CONFIG, _Config)
    unused = ("embeddings.position_ids", "cls.", *(() if config.scores else ("pooler.",)))
    renamed = {name.removeprefix("bert."): source for name, source in read_headers(folder).items()}
    sources = {name: source for name, source in renamed.items() if not name.startswith(unused)}
    check_sources(sources, _expected_shapes(config), "a BERT")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    tensors = []
    for name, source in sources.items():
        stem, _, part = name.rpartition(".")
        tensors.append(
            Tensor(
                f"{_HEAD.get(stem) or names[stem]}.{part}",
                source,
                matrix_type=TensorType.F32 if name in _ADDED else TensorType.F16,
                rows=_context(folder, config) if name == _POSITIONS else None,
            )
        )
    return tensors


def _expected_shapes(config: _Config) -> dict[str, Shape]:
    width, inner = config.hidden_size, config.intermediate_size
    layer: dict[str, Shape] = {
        **{f"attention.self.{name}": (width, width) for name in ("query", "key", "value")},
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (inner, width),
        "output.dense": (width, inner),
        "output.LayerNorm": (width,),
    }
    weights = {
        f"encoder.layer.{index}.{name}": shape
        for index in range(config.num_hidden_layers)
        for name, shape in layer.items()
    }
    weights["embeddings.LayerNorm"] = (width,)
    if config.scores:
        weights |= {"pooler.dense": (width, width), "classifier": (1, width)}
    return with_biases(weights) | {
        "embeddings.word_embeddings.weight": (config.vocab_size, width),
        "embeddings.token_type_embeddings.weight": (config.type_vocab_size, width),
        _POSITIONS: (config.max_position_embeddings, width),
    }
