"""The files that make up a safetensors checkpoint."""

from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from tapster.native.errors import StartupError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# What sentence-transformers adds to a model.
MODULES = "modules.json"
POOLING_CONFIG = "1_Pooling/config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
# What a model that sees pictures adds.
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"

# Enough to tell whether a model converts, before its weights are fetched.
METADATA = (
    *(CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, WEIGHTS_INDEX),
    *(MODULES, POOLING_CONFIG, SENTENCE_CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_TEMPLATE),
)
_FAMILIES: dict[str, Literal["bert", "smolvlm"]] = {
    "BertModel": "bert",
    "BertForSequenceClassification": "bert",
    "Idefics3ForConditionalGeneration": "smolvlm",
}

Schema = TypeVar("Schema", bound=BaseModel)


class CannotConvert(StartupError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Tapster cannot convert this model: {reason}. Instead, use a GGUF of it; "
            'searching Hugging Face for its name and "GGUF" usually finds one.'
        )


class _WeightsIndex(BaseModel):
    weight_map: dict[str, str]


class _Architectures(BaseModel):
    architectures: list[str] | None = None


def read_json(path: Path, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        raise CannotConvert(f"it has no {path.name}") from None
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(str(key) for key in first["loc"]) or "the file"
        raise CannotConvert(f"{path.name} is not as expected ({field}: {first['msg']})") from None


def family(folder: Path) -> Literal["llama", "bert", "smolvlm"]:
    """Whatever is neither of the others is read as a Llama, and refused if it is none."""
    names = read_json(folder / CONFIG, _Architectures).architectures or []
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), "llama")


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold the weights, whether or not they are there yet."""
    if not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    names = sorted(set(read_json(folder / WEIGHTS_INDEX, _WeightsIndex).weight_map.values()))
    if any(Path(name).name != name for name in names):
        raise CannotConvert(f"{WEIGHTS_INDEX} names files outside its folder")
    return names
