"""The real models that the tests and benchmarks run, converted once for the machine."""

from pathlib import Path

from huggingface_hub import snapshot_download

from tapster.proxy.models.files.convert import convert_to_gguf
from tapster.proxy.models.files.locate import locate_model
from tests.support.llama_source import WORK_DIR

MODELS_DIR = WORK_DIR / "models"


def smol_repo(size: str = "135M") -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def smol_model(size: str = "135M") -> Path:
    return locate_model(smol_repo(size), MODELS_DIR).path


def one_layer_model() -> Path:
    """Writes nonsense thirty times faster, with the same tokenizer."""
    path = MODELS_DIR / "one-layer.gguf"
    if not path.exists():
        folder = snapshot_download(smol_repo(), allow_patterns=["*.json", "model.safetensors"])
        MODELS_DIR.mkdir(parents=True, exist_ok=True)
        convert_to_gguf(Path(folder), path, layers=1)
    return path
