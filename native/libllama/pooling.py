"""A context that gives one vector, or one score, for each whole sequence."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tapster.native.arrays import Tokens
from tapster.native.embeddings import Vectors
from tapster.native.errors import EngineError
from tapster.native.libllama import bindings
from tapster.native.libllama.batches import Batch
from tapster.native.libllama.failures import explain
from tapster.native.libllama.library import api, take_errors
from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary

MOST_SEQUENCES = 32
_POOLING = bindings.ENUMS["LLAMA_POOLING_TYPE"]


def tensors_among(path: Path, *names: str) -> set[str]:
    """Those that the file has. Only for one that llama.cpp has loaded."""
    file = api.gguf_init_from_file(str(path).encode(), bindings.gguf_init_params(True, None))
    try:
        return {name for name in names if api.gguf_find_tensor(file, name.encode()) >= 0}
    finally:
        api.gguf_free(file)


class Frame:
    """The tokens that a model wants before a text, after it, and between the two of a pair."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        handle, separator = vocabulary.handle, api.llama_vocab_sep(vocabulary.handle)
        # BERT's ends are always added, whatever the file says.
        is_bert = api.llama_vocab_type(handle) == bindings.LLAMA_VOCAB_TYPE_WPM
        end = separator if is_bert or vocabulary.eos is None else vocabulary.eos
        bos = vocabulary.bos
        self.start = [bos] if bos is not None and (is_bert or vocabulary.adds_bos) else []
        self.end = [end] if end >= 0 and (is_bert or api.llama_vocab_get_add_eos(handle)) else []
        is_doubled = separator >= 0 and not is_bert and api.llama_vocab_get_add_sep(handle)
        self.between = [*self.end, separator] if is_doubled else self.end


class PoolingContext:
    def __init__(self, model: Model, tokens: int, threads: int, pooling: str | None) -> None:
        params = api.llama_context_default_params()
        # Attention that looks both ways needs all of a sequence in one step.
        params.n_ctx = params.n_batch = params.n_ubatch = tokens
        params.n_seq_max, params.kv_unified = MOST_SEQUENCES, True
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = params.no_perf = True
        params.pooling_type = _POOLING[pooling or "unspecified"]
        self._handle = api.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise explain(
                f"No context of {tokens} tokens could be made",
                take_errors(),
                {},
                in_ram="Lower --embedding-ctx-size.",
                on_gpu="Lower --embedding-ctx-size, or leave out --embedding-gpu.",
            )
        self.pools = api.llama_pooling_type(self._handle) != _POOLING["none"]
        self._width = 1 if pooling == "rank" else api.llama_model_n_embd_out(model.handle)

    def run(self, sequences: Sequence[Tokens] | Sequence[Vectors]) -> Vectors:
        """Each sequence is tokens, or the rows that stand for them."""
        lengths = list(map(len, sequences))
        batch = Batch(
            np.concatenate(sequences),
            np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
            np.repeat(np.arange(len(lengths), dtype=np.int32), lengths),
            has_outputs=True,
        )
        api.llama_memory_clear(api.llama_get_memory(self._handle), False)
        if code := api.llama_decode(self._handle, batch.struct):
            raise EngineError(f"llama.cpp failed to embed (code {code}): {take_errors()}")
        rows = (api.llama_get_embeddings_seq(self._handle, n) for n in range(len(lengths)))
        return np.array([np.ctypeslib.as_array(row, (self._width,)) for row in rows])
