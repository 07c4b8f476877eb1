"""The real models that the tests and benchmarks run, converted once for the machine."""

from pathlib import Path

from tapster.proxy.models.files import hub
from tapster.proxy.models.files.convert import convert_to_gguf
from tapster.proxy.models.files.locate import locate_model
from tests.support.work_folder import WORK_DIR, made_once

MODELS_DIR = WORK_DIR / "models"


def smol_repo(size: str = "135M") -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def smol_model(size: str = "135M") -> Path:
    return locate_model(smol_repo(size), MODELS_DIR).path


def one_layer_model() -> Path:
    """Writes nonsense thirty times faster, with the same tokenizer."""
    return made_once(
        "one-layer.gguf", lambda path: convert_to_gguf(hub.fetch(smol_repo(), None), path, layers=1)
    )
