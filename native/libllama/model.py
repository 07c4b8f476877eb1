"""A GGUF file, loaded with or without its weights."""

import ctypes
from pathlib import Path

from tapster.native.backend import ReportProgress
from tapster.native.errors import StartupError
from tapster.native.libllama.library import api, take_errors


class Model:
    def __init__(
        self,
        path: Path,
        *,
        gpu_layers: int = 0,
        weights: bool = True,
        report: ReportProgress | None = None,
    ) -> None:
        def on_progress(share: float, _: object) -> bool:
            if report:
                report(share)
            return True

        params = api.llama_model_default_params()
        params.progress_callback = api.llama_progress_callback(on_progress)
        params.vocab_only = not weights
        params.n_gpu_layers = gpu_layers
        self.handle = api.llama_model_load_from_file(str(path).encode(), params)
        if not self.handle:
            raise StartupError(
                f"{path} did not load: {take_errors()}. If the file is cut short, download it "
                "again; if memory ran out, lower --gpu-layers or use a smaller quantisation."
            )

    def close(self) -> None:
        api.llama_model_free(self.handle)

    def metadata(self, key: str) -> str | None:
        size = api.llama_model_meta_val_str(self.handle, key.encode(), None, 0)
        if size < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        api.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
        return buffer.value.decode(errors="replace")

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture") or ""

    def setting(self, key: str) -> str | None:
        return self.metadata(f"{self.architecture}.{key}")

    def number(self, key: str) -> int | None:
        """None also for a value that differs from layer to layer."""
        value = self.setting(key)
        return int(value) if value and value.isdigit() else None

    @property
    def parameters(self) -> int:
        return int(api.llama_model_n_params(self.handle))

    @property
    def sliding_window(self) -> int:
        return int(api.llama_model_n_swa(self.handle))

    @property
    def has_recurrent_state(self) -> bool:
        return bool(
            api.llama_model_is_recurrent(self.handle) or api.llama_model_is_hybrid(self.handle)
        )

    @property
    def has_plain_rope(self) -> bool:
        plain = (api.LLAMA_ROPE_TYPE_NORM, api.LLAMA_ROPE_TYPE_NEOX)
        return api.llama_model_rope_type(self.handle) in plain

    @property
    def writes_text(self) -> bool:
        return not (
            api.llama_model_has_encoder(self.handle)
            or api.llama_model_is_diffusion(self.handle)
            or self.setting("attention.causal") == "false"
        )
