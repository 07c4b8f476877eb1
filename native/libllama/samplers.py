"""llama.cpp's own samplers, and the candidate array that they share with ours."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Logits, Tokens
from tapster.native.libllama import bindings
from tapster.native.libllama.library import api

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates:
    """The tokens that are still in the running. `ids` and `logits` are views that C shares."""

    def __init__(self, vocabulary_size: int) -> None:
        self._rows = np.zeros(vocabulary_size, _CANDIDATE)
        self._every_id = np.arange(vocabulary_size, dtype=np.int32)
        self._address = self._rows.ctypes.data
        self._first_row = self._rows.ctypes.data_as(ctypes.POINTER(bindings.llama_token_data))
        self._array = bindings.llama_token_data_array()
        self.pointer = ctypes.byref(self._array)

    def fill(self, logits: Logits, ids: Tokens | None = None) -> None:
        rows = self._rows[: len(logits)]
        rows["id"], rows["logit"] = self._every_id if ids is None else ids, logits
        array = self._array
        array.data, array.size, array.selected, array.sorted = self._first_row, len(rows), -1, False

    @property
    def _live(self) -> NDArray[np.void]:
        # XTC drops the best candidates by moving the array's start.
        start = ctypes.addressof(self._array.data.contents) - self._address
        return self._rows[start // _CANDIDATE.itemsize :][: self._array.size]

    @property
    def ids(self) -> Tokens:
        return self._live["id"]

    @property
    def logits(self) -> Logits:
        return self._live["logit"]

    def mark_unsorted(self) -> None:
        self._array.sorted = False

    @property
    def selected(self) -> int:
        return int(self._array.data[self._array.selected].id)


class LlamaSampler:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        weakref.finalize(self, api.llama_sampler_free, handle)

    @classmethod
    def make(cls, name: str, *arguments: object) -> "LlamaSampler":
        """Calls llama_sampler_init_NAME."""
        return cls(getattr(api, f"llama_sampler_init_{name}")(*arguments))

    def clone(self) -> "LlamaSampler":
        return LlamaSampler(api.llama_sampler_clone(self._handle))

    def apply(self, candidates: Candidates) -> None:
        api.llama_sampler_apply(self._handle, candidates.pointer)

    def accept(self, token: int) -> None:
        api.llama_sampler_accept(self._handle, token)


def c_strings(texts: Iterable[str]) -> Any:
    raw = [text.encode(errors="replace") for text in texts]
    return (ctypes.c_char_p * len(raw))(*raw)
