"""Loads an embedding model or a reranker, and runs inputs through it in packed batches."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from tapster.native.embedding.inputs import Framed, Framer
from tapster.native.embeddings import Embedded, EmbedderSpec, EmbeddingRequest, Vectors
from tapster.native.errors import NotANumber, RequestError, StartupError
from tapster.native.libllama import library
from tapster.native.libllama.model import Model, Weights
from tapster.native.libllama.pooling import MOST_SEQUENCES, PoolingContext, tensors_among
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.loading import hardware
from tapster.native.loading.fitting import choose_gpus
from tapster.native.memory import Placement
from tapster.native.settings import ModelSettings

if TYPE_CHECKING:
    from tapster.native.embedding.segments import Segments

log = logging.getLogger(__name__)

# Attention spans a whole batch, so on a CPU a longer one costs more than it saves.
_CPU_BATCH = 256
_POOLER, _CLASSIFIER, _SEGMENTS = "cls.weight", "cls.output.weight", "token_types.weight"
_ALL_LAYERS = 999


class Embedder:
    def __init__(self, spec: EmbedderSpec) -> None:
        """Raises `StartupError`."""
        library.load(spec.library)
        # A context runs one batch at a time, and OpenMP keeps a team for each thread that calls it.
        self._spec, self._runner = spec, ThreadPoolExecutor(1, "tapster-embedder")
        gpus = choose_gpus(ModelSettings(split_mode="none")) if spec.uses_gpu else []
        placement = Placement(spec.most_tokens, (_ALL_LAYERS,) * len(gpus))
        model = Model(spec.path, Weights(ModelSettings(), gpus, placement))
        tensors = tensors_among(spec.path, _POOLER, _CLASSIFIER, _SEGMENTS)
        _check_kind(spec, tensors)
        limit = min(spec.most_tokens, model.number("context_length") or spec.most_tokens)
        self._batch_tokens = limit if gpus else min(limit, _CPU_BATCH)
        threads = spec.threads or hardware.default_threads()
        pooling = "rank" if spec.reranks else spec.pooling
        self._context = PoolingContext(model, limit, threads, pooling)
        if not self._context.pools:
            raise StartupError(
                f"{spec.path} does not say how its tokens make one vector, so it may be no "
                "embedding model. If it is one, set --pooling to mean, cls or last."
            )
        template = model.metadata("tokenizer.chat_template.rerank")
        self._framer = Framer(Vocabulary(model), limit, template)
        self._segments = _segments(spec, model, tensors)
        log.info(
            "%s %s is on the %s, and reads up to %d tokens.",
            *("The reranker" if spec.reranks else "The embedding model", spec.name),
            *("GPU" if gpus else "CPU", limit),
        )

    def embed(self, request: EmbeddingRequest) -> Embedded:
        """Safe on any thread."""
        framer, query = self._framer, request.query
        framed = [
            framer.single(given) if query is None else framer.pair(query, str(given))
            for given in request.inputs
        ]
        field = "input" if query is None else "documents"
        for number, item in enumerate(framed, request.first):
            if not item.tokens:
                raise RequestError(f"item {number} is empty", field)
            if item.is_cut and not request.may_cut:
                raise RequestError(
                    f"item {number} is over the model's limit of {framer.limit} tokens. Shorten "
                    "it, or leave out truncate to have its end cut",
                    field,
                )
        vectors = np.concatenate(list(self._runner.map(self._run, self._packed(framed))))
        if not np.isfinite(vectors).all():
            raise NotANumber
        cut = tuple(number for number, item in enumerate(framed, request.first) if item.is_cut)
        return Embedded(self._spec.name, vectors, sum(len(item.tokens) for item in framed), cut)

    def _packed(self, framed: Sequence[Framed]) -> Iterator[list[Framed]]:
        batch, size = list[Framed](), 0
        for item in framed:
            size += len(item.tokens)
            if batch and (size > self._batch_tokens or len(batch) == MOST_SEQUENCES):
                yield batch
                batch, size = [], len(item.tokens)
            batch.append(item)
        yield batch

    def _run(self, batch: list[Framed]) -> Vectors:
        if self._segments:
            return self._context.run(list(map(self._segments.rows, batch)))
        return self._context.run([np.array(item.tokens, np.int32) for item in batch])


def _check_kind(spec: EmbedderSpec, tensors: set[str]) -> None:
    if spec.reranks and not tensors & {_POOLER, _CLASSIFIER}:
        raise StartupError(
            f"{spec.path} gives no score, so it is no reranker. An embedding model goes after "
            "--embedding-model."
        )
    if not spec.reranks and _CLASSIFIER in tensors:
        raise StartupError(f"{spec.path} is a reranker. It goes after --reranker-model.")


def _segments(spec: EmbedderSpec, model: Model, tensors: set[str]) -> "Segments | None":
    kinds = int(model.metadata("tokenizer.ggml.token_type_count") or 1)
    if not (spec.reranks and kinds > 1 and _SEGMENTS in tensors and model.architecture == "bert"):
        return None
    if _POOLER not in tensors:
        raise StartupError(
            f"{spec.path} lacks BERT's pooler, which llama.cpp's converter leaves out, so its "
            "scores would not be the model's. Name the model's own repository, and Tapster "
            "converts it whole."
        )
    # Imported late, as the GGUF reader is slow to load and few models need it.
    from tapster.native.embedding.segments import Segments

    return Segments(spec.path)
