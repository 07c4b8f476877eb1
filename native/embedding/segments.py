"""Tells a BERT reranker which tokens are the document's.

BERT adds one learned row to the query's tokens and another to the document's. llama.cpp adds the
first to all, which changes scores and their order. So such a model is given rows in place of
tokens, with the difference already added.
"""

from pathlib import Path

import gguf
import numpy as np

from tapster.native.embedding.inputs import Framed
from tapster.native.embeddings import Vectors


class Segments:
    def __init__(self, path: Path) -> None:
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._words, types = tensors["token_embd.weight"], tensors["token_types.weight"]
        first, second = gguf.dequantize(types.data, types.tensor_type)[:2]
        self._difference = second - first

    def rows(self, pair: Framed) -> Vectors:
        stored = self._words.data[pair.tokens]
        rows = np.array(gguf.dequantize(stored, self._words.tensor_type), np.float32)
        rows[pair.second :] += self._difference
        return rows
