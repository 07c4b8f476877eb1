"""Finds the Hugging Face tokenizer and chat template that a config puts in place of a GGUF's."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from tapster.native.errors import StartupError
from tapster.native.settings import TokenizerFile
from tapster.presets.files.file_set import explain
from tapster.proxy.models.files.checkpoint import CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG
from tapster.proxy.models.files.tokenizer_files import TokenizerConfig, TokenText


@dataclass(frozen=True)
class OtherTokenizer:
    file: TokenizerFile | None = None
    chat_template: str | None = None
    bos: str = ""
    eos: str = ""


def locate_tokenizer(name: str | None, config_path: str | None) -> OtherTokenizer:
    folder = _folder(name) if name else None
    path = Path(config_path).expanduser() if config_path else folder and folder / TOKENIZER_CONFIG
    if path is None:
        return OtherTokenizer()
    try:
        is_given = config_path or path.exists()
        config = TokenizerConfig.model_validate_json(
            path.read_text("utf-8-sig") if is_given else "{}"
        )
        template = _template(config, path.with_name(CHAT_TEMPLATE))
    except (OSError, UnicodeDecodeError, ValidationError) as error:
        raise StartupError(f"{path} is no usable tokenizer config: {explain(error)}") from error
    if config_path and not template:
        raise StartupError(f"{path} holds no chat_template. Name the chat model's own file.")
    bos, eos = (
        t.content if isinstance(t, TokenText) else t or ""
        for t in (config.bos_token, config.eos_token)
    )
    return OtherTokenizer(
        TokenizerFile(folder / TOKENIZER, bos, eos) if folder else None, template, bos, eos
    )


def _folder(name: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        # Imported late, so that a server with local files does not hold the hub's client.
        from tapster.proxy.models.files import hub

        folder = hub.fetch_files(name, (TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE))
    if not (folder / TOKENIZER).is_file():
        raise StartupError(
            f"{name} has no {TOKENIZER}. Name a folder or repo that has one; a lone "
            "tokenizer.model cannot be read."
        )
    return folder


def _template(config: TokenizerConfig, beside: Path) -> str | None:
    if isinstance(config.chat_template, list):
        named = {entry.name: entry.template for entry in config.chat_template}
        return named.get("default") or next(iter(named.values()), None)
    return config.chat_template or (beside.read_text("utf-8-sig") if beside.is_file() else None)
