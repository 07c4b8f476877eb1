"""Text to tokens and back. Safe on any thread."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise

from tapster.native.errors import RequestError
from tapster.native.libllama import bindings
from tapster.native.libllama.library import api
from tapster.native.libllama.model import Model

_WORD_END = re.compile(r"[^\W\d_][\W\d_]|\d\D")
_LONGEST_WORD = 512
# libllama's time grows with the square of the control tokens in one call.
_CONTROLS_PER_CALL = 256


def _without_endless_words(text: str) -> Iterator[str]:
    """Some BPE vocabularies split words with std::regex, whose stack overflows on a long one."""
    start = 0
    for at in range(0, len(text) - _LONGEST_WORD, _LONGEST_WORD):
        if not _WORD_END.search(text, at, at + _LONGEST_WORD):
            yield text[start : (start := at + _LONGEST_WORD // 2)]
    yield text[start:]


class Vocabulary:
    def __init__(self, model: Model) -> None:
        self._pieces: dict[int, bytes] = {}
        self.handle = api.llama_model_get_vocab(model.handle)
        self.size: int = api.llama_vocab_n_tokens(self.handle)
        self.bos: int | None = self._known(api.llama_vocab_bos(self.handle))
        self.eos: int | None = self._known(api.llama_vocab_eos(self.handle))
        self.adds_bos = self.bos is not None and bool(api.llama_vocab_get_add_bos(self.handle))
        self._is_bpe = api.llama_vocab_type(self.handle) == bindings.LLAMA_VOCAB_TYPE_BPE
        every = range(self.size)
        self.controls = frozenset(t for t in every if api.llama_vocab_is_control(self.handle, t))
        self.endings = frozenset(t for t in every if api.llama_vocab_is_eog(self.handle, t))
        count = ctypes.c_int32()
        suppressed = api.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count))
        self.suppressed: tuple[int, ...] = tuple(suppressed[i] for i in range(count.value))
        # SentencePiece puts a space token ahead of the newline.
        self.newline: int | None = next(reversed(self.tokenize("\n")), None)

    def _known(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None

    def check(self, tokens: Sequence[int], field: str) -> None:
        """libllama aborts the process on an id that it does not have."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise RequestError(f"token {token} is outside 0 to {self.size - 1}", field)

    def tokenize(self, text: str, *, parse_special: bool = True) -> list[int]:
        parts = self._with_few_controls(text) if parse_special else [text]
        if self._is_bpe:
            parts = [piece for part in parts for piece in _without_endless_words(part)]
        return [token for part in parts for token in self._tokenize(part, parse_special)]

    @cached_property
    def _control_spelling(self) -> re.Pattern[str]:
        spellings = sorted(filter(None, map(self.spelling, self.controls)), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def _with_few_controls(self, text: str) -> list[str]:
        found = islice(
            self._control_spelling.finditer(text), _CONTROLS_PER_CALL, None, _CONTROLS_PER_CALL
        )
        return [
            text[a:b] for a, b in pairwise([0, *(control.start() for control in found), len(text)])
        ]

    def _tokenize(self, text: str, parse_special: bool) -> list[int]:
        raw = text.encode(errors="replace")
        size = len(raw) + 8
        while True:
            buffer = (ctypes.c_int32 * size)()
            count = api.llama_tokenize(
                self.handle, raw, len(raw), buffer, size, False, parse_special
            )
            if count >= 0:
                return list(buffer[:count])
            size = -count

    def piece(self, token: int) -> bytes:
        """The token's bytes; a control token gives its spelling."""
        if token not in self._pieces:
            size = -api.llama_token_to_piece(self.handle, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            api.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def controls_in(self, texts: Sequence[str]) -> frozenset[int]:
        """The control tokens that these texts spell."""
        text = "\0".join(texts)
        return frozenset(token for token in self.controls if self.spelling(token) in text)

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.piece(token).decode(errors="replace")
