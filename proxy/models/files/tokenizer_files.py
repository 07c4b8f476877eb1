"""The parts of Hugging Face's tokenizer files that a GGUF needs."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt


class TokenText(BaseModel):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class AddedToken(TokenText):
    id: NonNegativeInt


class BpeModel(BaseModel):
    type: Literal["BPE"] = "BPE"
    vocab: dict[str, NonNegativeInt]
    merges: list[str | tuple[str, str]]
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: Literal[""] | None = None
    end_of_word_suffix: Literal[""] | None = None


class Tokenizer(BaseModel):
    # Later formats spell the steps differently, and would be misread rather than refused.
    version: Literal["1.0"] = "1.0"
    model: BpeModel
    added_tokens: list[AddedToken] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None

    def leading_tokens(self) -> list[str]:
        """The special tokens that the tokenizer puts before every text."""
        outer = self.post_processor or {}
        leading: list[str] = []
        for processor in outer.get("processors", [outer]):
            for piece in processor.get("single", []):
                if "SpecialToken" not in piece:
                    break
                leading.append(piece["SpecialToken"]["id"])
        return leading


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    added_tokens_decoder: dict[NonNegativeInt, TokenText] = {}
    bos_token: str | TokenText | None = None
    eos_token: str | TokenText | None = None
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    chat_template: str | list[NamedTemplate] | None = None


class GenerationConfig(BaseModel):
    eos_token_id: int | list[int] | None = None
