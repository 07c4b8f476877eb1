"""A model's MTP head: a second context, which reads hidden states beside its tokens."""

import ctypes
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tapster.native.arrays import Logits
from tapster.native.errors import EngineError
from tapster.native.libllama import bindings
from tapster.native.libllama.context import Context
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.library import api, take_errors
from tapster.native.libllama.model import Model
from tapster.native.memory import MemoryUse
from tapster.native.settings import ModelSettings

MOST_ROWS = 64


class Head:
    def __init__(self, model: Model, trunk: Context, settings: ModelSettings, cells: int) -> None:
        sizes = {"batch_size": MOST_ROWS, "ubatch_size": MOST_ROWS, "draft_max": 0}
        self._context = Context(model, settings.model_copy(update=sizes), cells, 1, head_of=trunk)
        self._trunk, self._width = trunk, api.llama_model_n_embd_out(model.handle)
        for context in (trunk, self._context):
            # Only for the rows that give logits.
            api.llama_set_embeddings_nextn(context.handle, True, True)
        self._batch = api.llama_batch_ext_init(self._context.handle)

    def close(self) -> None:
        api.llama_batch_ext_free(self._batch)
        self._context.close()

    def memory_use(self, gpus: Sequence[Gpu]) -> MemoryUse:
        """The weights are counted with the model's."""
        use = self._context.memory_use(gpus)
        return MemoryUse(
            tuple(replace(gpu, model=0) for gpu in use.gpus), replace(use.ram, model=0)
        )

    def model_state(self, row: int) -> Logits:
        """At a row of the model's last step."""
        return self._state(self._trunk, row)

    def _state(self, context: Context, row: int) -> Logits:
        pointer = api.llama_get_embeddings_nextn_ith(context.handle, row)
        if not pointer:
            raise EngineError(f"llama.cpp gave no hidden state for the MTP head: {take_errors()}")
        return np.ctypeslib.as_array(pointer, (self._width,)).copy()

    def read(self, position: int, rows: Collection[tuple[int, Logits]]) -> tuple[Logits, Logits]:
        """Replaces all from this position on. Gives the last row's logits and state."""
        self._context.remove(0, position)
        api.llama_batch_ext_clear(self._batch)
        for index, (token, state) in enumerate(rows):
            api.llama_batch_ext_add_token(self._batch, 0, token)
            api.llama_batch_ext_set_pos(self._batch, index, ctypes.c_int32(position + index))
            pointer = state.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            row = bindings.llama_embd(pointer, 1, self._width)
            api.llama_batch_ext_set_embd_state(self._batch, index, row)
        last = len(rows) - 1
        api.llama_batch_ext_set_output_logits(self._batch, last, True)
        if code := api.llama_process(
            self._context.handle, bindings.LLAMA_PROCESS_TYPE_DECODE, self._batch
        ):
            raise EngineError(f"The MTP head failed (code {code}): {take_errors()}")
        return self._context.logits(last), self._state(self._context, last)
