"""A batch for libllama that is made for one call, of tokens or of rows in their place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapster.native.libllama import bindings

_FIELD_TYPES: dict[str, Any] = {field[0]: field[1] for field in bindings.llama_batch._fields_}


class Batch:
    def __init__(
        self,
        inputs: NDArray[Any],
        positions: NDArray[np.int32],
        sequences: NDArray[np.int32],
        *,
        has_outputs: bool,
    ) -> None:
        """With M-RoPE, `positions` has a row for each of its four sections."""
        count = len(inputs)
        # The struct only points at these.
        self._sequences = np.ascontiguousarray(sequences, np.int32)
        self._arrays: dict[str, NDArray[Any]] = {
            "token" if inputs.ndim == 1 else "embd": np.ascontiguousarray(inputs),
            "pos": np.ascontiguousarray(positions, np.int32),
            "n_seq_id": np.ones(count, np.int32),
            "seq_id": (self._sequences.ctypes.data + 4 * np.arange(count)).astype(np.uintp),
            "logits": np.full(count, has_outputs, np.int8),
        }
        self.struct = bindings.llama_batch(n_tokens=count)
        for name, array in self._arrays.items():
            setattr(self.struct, name, array.ctypes.data_as(_FIELD_TYPES[name]))
