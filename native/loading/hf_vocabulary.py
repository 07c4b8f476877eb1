"""A Hugging Face tokenizer in place of the GGUF's own."""

import re

from tapster.native.errors import StartupError
from tapster.native.libllama.model import Model
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.settings import TokenizerFile

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


def _byte_level(token: str) -> bytes:
    return bytes(_BYTE_OF[c] for c in token) if _BYTE_OF.keys() >= set(token) else token.encode()


def _sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("\u2581", " ").encode()


class HfVocabulary(Vocabulary):
    """Tokens are spelled from the table: the tokenizer's decoder strips a lone token's space."""

    def __init__(self, model: Model, file: TokenizerFile) -> None:
        # Imported late, as few configs need it.
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(file.path).compile()
        except (OSError, ValueError) as error:
            raise StartupError(f"{file.path} is no usable tokenizer: {error}") from error
        super().__init__(model)
        ids, added = self._tokenizer.get_vocab(), self._tokenizer.added_tokens
        if max(ids.values()) >= self.size:
            raise StartupError(
                f"{file.path} has {max(ids.values()) + 1} tokens but the model only {self.size}. "
                "Name the tokenizer that the model was trained with."
            )
        spell = _byte_level if "\u0120" in ids and "\u2581" not in ids else _sentencepiece
        self._pieces = {number: spell(token) for token, number in ids.items()}
        self._pieces |= {number: token.content.encode() for number, token in added.items()}
        self.controls = frozenset(number for number, token in added.items() if token.special)
        self.bos, self.eos = ids.get(file.bos, self.bos), ids.get(file.eos, self.eos)
        self.endings |= {self.eos} if self.eos is not None else set()
        self.adds_bos = list(self._tokenizer.encode("a").ids[:1]) == [self.bos]

    def tokenize(self, text: str, *, parse_special: bool = True) -> list[int]:
        encoded = self._tokenizer.encode(
            text,
            add_special_tokens=False,
            encode_special_tokens=not parse_special,
            padding=None,
            truncation=None,
        )
        return [int(token) for token in encoded.ids]
