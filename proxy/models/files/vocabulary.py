"""Describe a checkpoint's tokenizer in a GGUF's terms."""

from pathlib import Path

from gguf import GGUFWriter, TokenType

from tapster.proxy.models.files import checkpoint, pre_tokenizers
from tapster.proxy.models.files.checkpoint import CannotConvert, Schema, read_json
from tapster.proxy.models.files.llama_config import LlamaConfig
from tapster.proxy.models.files.tokenizer_files import (
    GenerationConfig,
    Tokenizer,
    TokenizerConfig,
    TokenText,
)

_BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}
# llama.cpp ends a reply at these by their spelling, so they need none of the few end slots.
_KNOWN_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"}


def add_vocabulary(writer: GGUFWriter, folder: Path, config: LlamaConfig) -> None:
    tokenizer = read_json(folder / checkpoint.TOKENIZER, Tokenizer)
    settings = _read_optional(folder / checkpoint.TOKENIZER_CONFIG, TokenizerConfig)
    generation = _read_optional(folder / checkpoint.GENERATION_CONFIG, GenerationConfig)

    tokens, types = _list_tokens(tokenizer, settings, config.vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if tokenizer.model.byte_fallback:
        _add_sentencepiece(writer, tokenizer, settings, tokens)
    else:
        _add_byte_level(writer, tokenizer)
    if tokenizer.model.unk_token in tokens:
        writer.add_unk_token_id(tokens.index(tokenizer.model.unk_token))
    _add_start_token(writer, tokenizer, settings, config, tokens)
    _add_end_tokens(writer, settings, config, generation, tokens)
    if template := _chat_template(folder, settings):
        writer.add_chat_template(template)


def _read_optional(path: Path, schema: type[Schema]) -> Schema:
    return read_json(path, schema) if path.is_file() else schema()


def _list_tokens(
    tokenizer: Tokenizer, settings: TokenizerConfig, size: int
) -> tuple[list[str], list[TokenType]]:
    model = tokenizer.model
    if max(model.vocab.values(), default=0) >= size:
        raise CannotConvert(f"its tokenizer has more tokens than the model's {size}")
    # The embedding table is often padded past the last token.
    tokens = [f"[UNUSED_ROW_{index}]" for index in range(size)]
    types = [TokenType.UNUSED] * size
    for text, index in model.vocab.items():
        is_byte = model.byte_fallback and text in _BYTE_TOKENS
        tokens[index], types[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL

    added = settings.added_tokens_decoder | {token.id: token for token in tokenizer.added_tokens}
    for index, token in added.items():
        if index >= size:
            continue  # such as a padding token, for which the model has no row
        if token.lstrip or token.rstrip or token.single_word:
            raise CannotConvert(f"its token {token.content} depends on the spaces around it")
        tokens[index] = token.content
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if len(set(tokens)) < size or "" in tokens:
        raise CannotConvert("its tokenizer has empty or repeated tokens")
    return tokens, types


def _add_byte_level(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    model = tokenizer.model
    if not model.merges:
        raise CannotConvert("its tokenizer has no merges")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(
        pre_tokenizers.byte_level_name(
            tokenizer.normalizer, tokenizer.pre_tokenizer, model.ignore_merges
        )
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model.merges])


def _add_sentencepiece(
    writer: GGUFWriter, tokenizer: Tokenizer, settings: TokenizerConfig, tokens: list[str]
) -> None:
    if not _BYTE_TOKENS.issubset(tokens):
        raise CannotConvert("its tokenizer cannot spell every byte")
    space = pre_tokenizers.sentencepiece_adds_space(tokenizer.normalizer, tokenizer.pre_tokenizer)
    # llama.cpp merges into the piece with the highest score, so an early merge scores high.
    ranks: dict[str, int] = {}
    for merge in tokenizer.model.merges:
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), len(ranks))
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(ranks))) for token in tokens])
    writer.add_add_space_prefix(space and settings.add_prefix_space is not False)


def _add_start_token(
    writer: GGUFWriter,
    tokenizer: Tokenizer,
    settings: TokenizerConfig,
    config: LlamaConfig,
    tokens: list[str],
) -> None:
    leading = tokenizer.leading_tokens()
    if len(leading) > 1:
        raise CannotConvert("its tokenizer starts every text with several tokens")
    starts = _token_ids(tokens, *leading, settings.bos_token, config.bos_token_id)
    add = bool(leading) if settings.add_bos_token is None else settings.add_bos_token
    if starts:
        writer.add_bos_token_id(starts[0])
    elif add:
        raise CannotConvert("it does not say which token starts a text")
    writer.add_add_bos_token(add)
    # Some tokenizers were saved from training with this on; it would end every prompt.
    writer.add_add_eos_token(False)


def _add_end_tokens(
    writer: GGUFWriter,
    settings: TokenizerConfig,
    config: LlamaConfig,
    generation: GenerationConfig,
    tokens: list[str],
) -> None:
    stated = generation.eos_token_id if generation.eos_token_id is not None else config.eos_token_id
    ends = _token_ids(
        tokens, settings.eos_token, *(stated if isinstance(stated, list) else [stated])
    )
    if not ends:
        raise CannotConvert("it does not say which token ends a text")
    ends[1:] = [end for end in ends[1:] if tokens[end] not in _KNOWN_ENDS]
    slots = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    if len(ends) > len(slots):
        raise CannotConvert(f"it has {len(ends)} end tokens, and a GGUF holds {len(slots)}")
    for fill, end in zip(slots, ends, strict=False):
        fill(end)


def _token_ids(tokens: list[str], *mentions: str | TokenText | int | None) -> list[int]:
    """The distinct ids of the mentioned tokens that exist, in order."""
    ids: list[int] = []
    for mention in mentions:
        key = mention.content if isinstance(mention, TokenText) else mention
        if isinstance(key, str) and key in tokens:
            ids.append(tokens.index(key))
        elif isinstance(key, int) and 0 <= key < len(tokens):
            ids.append(key)
    return list(dict.fromkeys(ids))


def _chat_template(folder: Path, settings: TokenizerConfig) -> str | list[dict[str, str]] | None:
    if (folder / checkpoint.CHAT_TEMPLATE).is_file():
        return (folder / checkpoint.CHAT_TEMPLATE).read_text(encoding="utf-8", errors="replace")
    if (folder / checkpoint.PROCESSOR_TEMPLATE).is_file():
        settings = read_json(folder / checkpoint.PROCESSOR_TEMPLATE, TokenizerConfig)
    if isinstance(settings.chat_template, list):
        return [template.model_dump() for template in settings.chat_template]
    return settings.chat_template
