"""A vision projector (mmproj), run by libmtmd: it turns a picture into rows for the model."""

import ctypes
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tapster.native.arrays import Tokens
from tapster.native.errors import EngineError, RequestError, StartupError
from tapster.native.libllama import bindings, library
from tapster.native.libllama.context import Rows
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.failures import explain
from tapster.native.libllama.library import api, take_errors
from tapster.native.libllama.model import Model
from tapster.native.settings import ProjectorFile

_SAMPLE_SIZE = (1024, 1024)


@dataclass(frozen=True)
class TileShape:
    cells: int
    positions: int


# The model's own markup around and between its tiles, and the tiles.
PictureLayout = list[Tokens | TileShape]


class Tiling:
    """A picture cut up as the projector wants it. With no pixels, it only tells the layout."""

    def __init__(self, projector: int, width: int, height: int, pixels: bytes | None) -> None:
        self._handle = api.mtmd_input_chunks_init()
        bitmap = api.mtmd_bitmap_init(width, height, pixels)
        part = ctypes.pointer(bindings.mtmd_input_part(None, bitmap))
        code = api.mtmd_tokenize_from_parts(projector, self._handle, ctypes.byref(part), 1, False)
        api.mtmd_bitmap_free(bitmap)
        if code:
            self.close()
            raise RequestError(
                f"The model cannot take a picture of {width} by {height} pixels: {take_errors()}"
            )
        count = api.mtmd_input_chunks_size(self._handle)
        self.chunks = [api.mtmd_input_chunks_get(self._handle, n) for n in range(count)]
        self.layout: PictureLayout = list(map(_described, self.chunks))

    def close(self) -> None:
        api.mtmd_input_chunks_free(self._handle)


def _described(chunk: int) -> Tokens | TileShape:
    count = api.mtmd_input_chunk_get_n_tokens(chunk)
    if api.mtmd_input_chunk_get_type(chunk) != bindings.MTMD_INPUT_CHUNK_TYPE_TEXT:
        return TileShape(count, api.mtmd_input_chunk_get_n_pos(chunk))
    tokens = api.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))
    return np.array(tokens[:count], np.int32)


class Projector:
    def __init__(self, file: ProjectorFile, model: Model, gpu: Gpu | None, threads: int) -> None:
        """Raises `StartupError`."""
        library.load_mtmd()
        params = api.mtmd_context_params_default()
        params.use_gpu, params.device = gpu is not None, gpu.handle if gpu else None
        params.n_threads, params.print_timings = threads, False
        params.image_min_tokens = file.least_tokens or params.image_min_tokens
        params.image_max_tokens = file.most_tokens or params.image_max_tokens
        self._handle = api.mtmd_init_from_file(str(file.path).encode(), model.handle, params)
        if not self._handle:
            raise explain(
                f"The projector {file.path} did not load",
                take_errors(),
                {"": "It must be the mmproj file of this very model."},
                in_ram="Close other programs, or add --no-mmproj.",
                on_gpu="Add --no-mmproj-offload.",
            )
        self._width = api.llama_model_n_embd_inp(model.handle)
        self.looks_both_ways = bool(api.mtmd_decode_use_non_causal(self._handle, None))
        self.has_grid_positions = bool(api.mtmd_decode_use_mrope(self._handle))
        if problem := self._problem(model):
            self.close()
            raise StartupError(f"The projector {file.path} {problem}.")

    def _problem(self, model: Model) -> str | None:
        if not api.mtmd_support_vision(self._handle):
            return "is not for pictures, and Tapster takes no sound"
        if model.has_rope and not model.has_plain_rope and not self.has_grid_positions:
            return "gives its pictures positions of a kind that Tapster's cache does not know"
        layout = self.layout(*_SAMPLE_SIZE)
        if any(not isinstance(part, TileShape) and (part < 0).any() for part in layout):
            return "needs tokens that this model does not have"
        return None

    def close(self) -> None:
        api.mtmd_free(self._handle)

    def tiling(self, width: int, height: int, pixels: bytes | None) -> Tiling:
        """Safe on any thread. The pixels are RGB."""
        return Tiling(self._handle, width, height, pixels)

    def layout(self, width: int, height: int) -> PictureLayout:
        tiling = self.tiling(width, height, None)
        tiling.close()
        return tiling.layout

    def encode(self, tiling: Tiling, part: int) -> Rows:
        """`part` is a tile's place in the layout."""
        chunk = tiling.chunks[part]
        if api.mtmd_encode_chunk(self._handle, chunk):
            raise EngineError(f"llama.cpp failed to encode a picture: {take_errors()}")
        shape = (api.mtmd_input_chunk_get_n_tokens(chunk), self._width)
        values = np.ctypeslib.as_array(api.mtmd_get_output_embd(self._handle), shape).copy()
        grid = _grid(chunk, len(values)) if self.has_grid_positions else None
        return Rows(values, grid, self.looks_both_ways)


def _grid(chunk: int, cells: int) -> NDArray[np.int32]:
    image = api.mtmd_input_chunk_get_tokens_image(chunk)
    places = (api.mtmd_image_tokens_get_decoder_pos(image, 0, cell) for cell in range(cells))
    return np.array([(place.t, place.y, place.x) for place in places], np.int32).T
