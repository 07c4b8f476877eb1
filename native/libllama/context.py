"""A model's KV cells and the step that fills them. One thread owns a context."""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapster.native.adapters import Adapters
from tapster.native.arrays import Bytes, Logits, Tokens
from tapster.native.errors import EngineError, RestoreFailed
from tapster.native.libllama import bindings, breakdown
from tapster.native.libllama.batches import Batch
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.failures import explain
from tapster.native.libllama.library import api, take_errors
from tapster.native.libllama.model import Model
from tapster.native.libllama.padding import Padding
from tapster.native.memory import MemoryUse
from tapster.native.meters import Meters
from tapster.native.settings import ModelSettings

_GGML_TYPES = bindings.ENUMS["GGML_TYPE"]
_FLASH_ATTENTION = {"auto": "auto", "off": "disabled", "on": "enabled"}
_PASSED_THROUGH = (
    "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor",
    "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip
_REMEDIES = {
    "(?i)requires flash.att": "Leave --flash-attn at auto, or the cache's type at f16.",
    "cache type": "Leave --cache-type-k and --cache-type-v at f16 for this model.",
}
_END = -1
_ABORTED = 2


@dataclass(frozen=True)
class Rows:
    """What a projector made of a picture's tile, or a part of that. Each row fills one cell."""

    values: NDArray[np.float32]
    # Under M-RoPE, each row's time, y and x, counted from the tile's position.
    grid: NDArray[np.int32] | None
    looks_both_ways: bool

    def positions(self, first: int) -> NDArray[np.int32]:
        if self.grid is None:
            return np.arange(first, first + len(self.values), dtype=np.int32)
        return np.pad(self.grid + first, ((0, 1), (0, 0)))


@dataclass(frozen=True)
class Slice:
    """Tokens that continue a sequence at its end."""

    sequence: int
    position: int
    tokens: Tokens
    wants_logits: bool = False
    # All slices of a batch have the same.
    adapters: Adapters = ()
    # Evaluated in place of the tokens, if those stand for a picture.
    rows: Rows | None = None


def _parameters(settings: ModelSettings, cells: int, sequences: int) -> Any:
    params = api.llama_context_default_params()
    params.n_ctx, params.n_seq_max, params.kv_unified = cells, sequences, True
    params.n_batch = settings.batch_size or settings.ubatch_size
    params.n_ubatch = settings.ubatch_size
    params.n_outputs_max = min(max(sequences, settings.draft_max + 1), params.n_batch)
    params.n_threads = settings.threads
    params.n_threads_batch = settings.threads_batch or settings.threads
    params.flash_attn_type = bindings.ENUMS["LLAMA_FLASH_ATTN_TYPE"][
        _FLASH_ATTENTION[settings.flash_attn]
    ]
    params.type_k = _GGML_TYPES[settings.cache_type_k]
    params.type_v = _GGML_TYPES[settings.cache_type_v]
    params.offload_kqv, params.swa_full = settings.kv_offload, settings.swa_full
    params.rope_scaling_type = bindings.ENUMS["LLAMA_ROPE_SCALING_TYPE"][
        settings.rope_scaling or "unspecified"
    ]
    params.no_perf = True
    if settings.rope_scale:
        params.rope_freq_scale = 1 / settings.rope_scale
    for name in _PASSED_THROUGH:
        if (value := getattr(settings, name)) is not None:
            setattr(params, name, value)
    return params


def _state_flags(partial: bool) -> int:
    return bindings.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0


def _check(code: int) -> None:
    if code:
        raise EngineError(f"llama.cpp failed to evaluate (code {code}): {take_errors()}")


class Context:
    def __init__(
        self,
        model: Model,
        settings: ModelSettings,
        cells: int,
        sequences: int,
        head_of: "Context | None" = None,
    ) -> None:
        # libllama overwrites a cell that lies behind the sliding window unless two sequences
        # hold it, even with swa_full. So then every sequence has a twin that holds it too.
        self._twins = (0, sequences) if settings.swa_full else (0,)
        params = _parameters(settings, cells, sequences * len(self._twins))
        if head_of:
            params.ctx_type, params.ctx_other = bindings.LLAMA_CONTEXT_TYPE_MTP, head_of.handle
        self.handle: int = api.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise explain(
                f"No context of {settings.ctx_size} tokens could be made",
                take_errors(),
                _REMEDIES,
                in_ram="Lower --ctx-size, or close other programs.",
                on_gpu="Lower --ctx-size or --gpu-layers.",
            )
        self.sequences = sequences
        self.cells: int = api.llama_n_ctx(self.handle)
        self.padding: Padding | None = None
        self.batch_size: int = api.llama_n_batch(self.handle)
        # The most tokens that are computed together.
        self.step_size = min(self.batch_size, settings.ubatch_size)
        self.is_on_gpu, self.meters = model.is_on_gpu, Meters()
        self._memory = api.llama_get_memory(self.handle)
        self._vocabulary_size = model.vocabulary_size
        self._model = model
        self._adapters: Adapters = ()
        self._make_batch()

    def _make_batch(self) -> None:
        size = self.batch_size
        self._tokens, self._positions, self._owners = np.zeros((3, size), np.int32)
        self._outputs = np.zeros(size, np.bool_)
        self._owner_counts = np.ones(size, np.int32)
        self._owner_pointers = (self._owners.ctypes.data + 4 * np.arange(size)).astype(np.uintp)
        self._batch = bindings.llama_batch()
        types: dict[str, Any] = {field[0]: field[1] for field in bindings.llama_batch._fields_}
        for name, array in (
            ("token", self._tokens),
            ("pos", self._positions),
            ("n_seq_id", self._owner_counts),
            ("seq_id", self._owner_pointers),
            ("logits", self._outputs),
        ):
            setattr(self._batch, name, array.ctypes.data_as(types[name]))

    def close(self) -> None:
        api.llama_free(self.handle)

    def memory_use(self, gpus: Sequence[Gpu]) -> MemoryUse:
        return breakdown.memory_use(self.handle, gpus)

    @property
    def can_shift(self) -> bool:
        return bool(api.llama_memory_can_shift(self._memory))

    def decode(self, slices: Sequence[Slice]) -> list[Logits | None]:
        """The logits after each slice that wants them, valid until the next call."""
        code, rows = self._run(slices)
        _check(code)
        return [None if row is None else self.logits(row) for row in rows]

    def decode_each(self, part: Slice) -> list[Logits]:
        """The logits after each of its tokens, valid until the next call."""
        self._switch_to(part.adapters)
        _check(self._run_tokens([part], every_row=True)[0])
        return [self.logits(row) for row in range(len(part.tokens))]

    def decode_unless(
        self, part: Slice, interrupted: Callable[[], bool]
    ) -> tuple[bool, Logits | None]:
        """Whether it finished, and any logits. On a CPU it gives up at once when interrupted."""

        def gives_up(_: object) -> bool:
            # libllama first turns any shifted keys, and would leave them half turned if stopped.
            # It gives the slice its cells only after that.
            return interrupted() and self.length(part.sequence) > part.position

        callback = bindings.ggml_abort_callback(gives_up)
        api.llama_set_abort_callback(self.handle, callback, None)
        try:
            code, (row,) = self._run([part])
        finally:
            api.llama_set_abort_callback(self.handle, bindings.ggml_abort_callback(), None)
        if code == _ABORTED:
            return False, None
        _check(code)
        return True, None if row is None else self.logits(row)

    def _run(self, slices: Sequence[Slice]) -> tuple[int, list[int | None]]:
        (adapters,) = {part.adapters for part in slices}
        self._switch_to(adapters)
        # Pictures go first, since a later step would overwrite the logits.
        for part in slices:
            if part.rows and (code := self._run_rows(part, part.rows)):
                return code, [None] * len(slices)
        texts = [part for part in slices if not part.rows]
        code, rows = self._run_tokens(texts) if texts else (0, [])
        return code, [None if part.rows else rows.pop(0) for part in slices]

    def _run_rows(self, part: Slice, rows: Rows) -> int:
        positions, code = rows.positions(part.position), 0
        if rows.looks_both_ways:
            api.llama_set_causal_attn(self.handle, False)
        for start in range(0, len(rows.values), self.batch_size):
            some = slice(start, start + self.batch_size)
            owners = np.full(len(rows.values[some]), part.sequence, np.int32)
            batch = Batch(rows.values[some], positions[..., some], owners, has_outputs=False)
            if code := api.llama_decode(self.handle, batch.struct):
                break
        api.llama_synchronize(self.handle)
        api.llama_set_causal_attn(self.handle, True)
        self._pin(part.sequence, part.position)
        return code

    def _run_tokens(
        self, slices: Sequence[Slice], *, every_row: bool = False
    ) -> tuple[int, list[int | None]]:
        last, filler = slices[-1], 0
        depth, count = last.position + len(last.tokens), sum(len(part.tokens) for part in slices)
        # Filler would change how a reply's own tokens round.
        if self.padding and not every_row and (len(last.tokens) > 1 or not last.wants_logits):
            filler = self.padding.filler(count, depth)
        # Attention looks only backwards, so the real tokens never see the filler.
        padding = replace(
            last, position=depth, tokens=np.zeros(filler, np.int32), wants_logits=False
        )
        rows = self._fill([*slices, padding] if filler else slices)[: len(slices)]
        self._outputs[:count] |= every_row
        started = time.perf_counter()
        code: int = api.llama_decode(self.handle, self._batch)
        # A GPU returns before it is done, and slices are sized by the time they take.
        api.llama_synchronize(self.handle)
        if not code:
            self.meters.record_step(count, time.perf_counter() - started)
        if filler:
            self.remove(last.sequence, depth)
        for part in slices:
            self._pin(part.sequence, part.position)
        return code, rows

    def _switch_to(self, adapters: Adapters) -> None:
        if adapters != self._adapters:
            handles = np.array([self._model.adapters[number] for number, _ in adapters], np.uintp)
            scales = np.array([scale for _, scale in adapters], np.float32)
            api.llama_set_adapters_lora(
                self.handle, handles.ctypes.data, len(adapters), scales.ctypes.data
            )
            self._adapters = adapters

    def _fill(self, slices: Sequence[Slice]) -> list[int | None]:
        end = 0
        last_rows: list[int | None] = []
        for part in slices:
            start, end = end, end + len(part.tokens)
            self._tokens[start:end] = part.tokens
            self._positions[start:end] = np.arange(part.position, part.position + end - start)
            self._owners[start:end] = part.sequence
            self._outputs[start:end] = False
            self._outputs[end - 1] = part.wants_logits
            last_rows.append(end - 1 if part.wants_logits else None)
        self._batch.n_tokens = end
        return last_rows

    def logits(self, row: int) -> Logits:
        pointer = api.llama_get_logits_ith(self.handle, row)
        row_type: Any = ctypes.c_float * self._vocabulary_size
        return np.frombuffer(row_type.from_address(ctypes.addressof(pointer.contents)), np.float32)

    def _pin(self, sequence: int, start: int) -> None:
        for twin in self._twins[1:]:
            api.llama_memory_seq_cp(self._memory, sequence, sequence + twin, start, _END)

    def clear(self) -> None:
        api.llama_memory_clear(self._memory, False)

    def remove(self, sequence: int, start: int = 0, stop: int = _END) -> None:
        for twin in self._twins:
            if not api.llama_memory_seq_rm(self._memory, sequence + twin, start, stop):
                raise EngineError(f"llama.cpp cannot cut a sequence at position {start}")

    def share(self, source: int, target: int, start: int = 0, stop: int = _END) -> None:
        for twin in self._twins:
            api.llama_memory_seq_cp(self._memory, source + twin, target + twin, start, stop)

    def hand_over(self, source: int, target: int, start: int = 0, stop: int = _END) -> None:
        self.share(source, target, start, stop)
        self.remove(source, start, stop)

    def shift(self, sequence: int, distance: int) -> None:
        """The keys turn at the next decode; until then the sequence must not be saved."""
        if distance:
            api.llama_memory_seq_add(self._memory, sequence, 0, _END, distance)

    def first_position(self, sequence: int) -> int:
        """Of the window's cells, if the model has one. It is -1 if there are none."""
        return int(api.llama_memory_seq_pos_min(self._memory, sequence))

    def length(self, sequence: int) -> int:
        return int(api.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def saved_size(self, sequence: int, *, partial: bool = False) -> int:
        return int(api.llama_state_seq_get_size_ext(self.handle, sequence, _state_flags(partial)))

    def save(self, sequence: int, *, partial: bool = False) -> Bytes:
        """With `partial`, only the state that cannot be cut back: recurrent or sliding."""
        data = np.empty(self.saved_size(sequence, partial=partial), np.uint8)
        with self.meters.save.timing(len(data)):
            self._transfer(api.llama_state_seq_get_data_ext, sequence, data, partial)
        return data

    def restore(self, sequence: int, data: Bytes, *, partial: bool = False) -> None:
        try:
            with self.meters.restore.timing(len(data)):
                self._transfer(api.llama_state_seq_set_data_ext, sequence, data, partial)
        except EngineError as error:
            raise RestoreFailed(str(error)) from error
        self._pin(sequence, 0)

    def _transfer(self, function: Any, sequence: int, data: Bytes, partial: bool) -> None:
        if not function(self.handle, data.ctypes.data, len(data), sequence, _state_flags(partial)):
            raise EngineError(f"llama.cpp failed to copy cached state: {take_errors()}")
