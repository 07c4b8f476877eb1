"""A model's weights at Q4_K_M: the loss that users already accept, to hold a splice's against."""

import ctypes
from pathlib import Path

from tests.support.llama_source import their_python


def q4_copy(model: Path) -> Path:
    path = model.with_name(model.name.replace("Q8_0", "Q4_K_M"))
    if not path.exists():
        llama = their_python("llama_cpp")
        params = llama.llama_model_quantize_default_params()
        params.ftype, params.allow_requantize = llama.LLAMA_FTYPE_MOSTLY_Q4_K_M, True
        partial = path.with_suffix(".partial")
        if llama.llama_model_quantize(bytes(model), bytes(partial), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantize {model.name}.")
        partial.rename(path)
    return path
