"""The tokens that a request's prompt evaluates, cut to fit where the request allows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tapster.native.arrays import Tokens, shared_prefix_length
from tapster.native.cache.matching import WINDOW, window_hashes
from tapster.native.errors import PromptTooLong, RequestError
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import STEP_SHARE, EngineRequest, Piece
from tapster.native.warn_once import warn_once

# For each token of context. Prose has about four.
_CHARACTERS_TRIED = 8
# Text that is cut at any character may split otherwise for a few tokens.
_UNSURE_TOKENS = 64


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    cut_tokens: int = 0


@lru_cache(maxsize=4)
def _tokenized(text: str, vocabulary: Vocabulary, *, parse_special: bool) -> list[int]:
    """A chat is counted to see whether it fits, and then started."""
    return vocabulary.tokenize(text, parse_special=parse_special)


def forget_texts() -> None:
    _tokenized.cache_clear()


def encode(
    pieces: Sequence[Piece], vocabulary: Vocabulary, *, add_bos: bool, parse_special: bool = True
) -> list[int]:
    """A prompt that starts with text starts with one BOS; one that starts with an id is as sent."""
    vocabulary.check([piece for piece in pieces if isinstance(piece, int)], "prompt")
    tokens: list[int] = []
    for piece in pieces:
        if isinstance(piece, str):
            tokens += _tokenized(piece, vocabulary, parse_special=parse_special)
        else:
            tokens.append(piece)
    starts_with_text = not pieces or isinstance(pieces[0], str)
    bos = vocabulary.bos
    if add_bos and starts_with_text and vocabulary.adds_bos and bos is not None:
        spelled = next((i for i, token in enumerate(tokens) if token != bos), len(tokens))
        return [bos, *tokens[spelled:]]
    return tokens


def _size(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, str) else 1 for piece in pieces)


def _ending(pieces: Sequence[Piece], size: int) -> list[Piece]:
    kept: list[Piece] = []
    for piece in reversed(pieces):
        if size <= 0:
            break
        kept.append(piece[-size:] if isinstance(piece, str) else piece)
        size -= _size([piece])
    return kept[::-1]


def _overflowing_end(
    pieces: Sequence[Piece], vocabulary: Vocabulary, context: int
) -> tuple[Sequence[Piece], int]:
    """Of a huge prompt, an ending that overflows by itself, and about how many tokens precede it.

    Any other prompt comes back whole.
    """
    whole, size = _size(pieces), _CHARACTERS_TRIED * (context + _UNSURE_TOKENS)
    while size < whole:
        ending = _ending(pieces, size)
        count = len(encode(ending, vocabulary, add_bos=False))
        if count > context + _UNSURE_TOKENS:
            return ending, max(1, count * (whole - size) // size)
        size *= 2
    return pieces, 0


def fit_prompt(
    request: EngineRequest, vocabulary: Vocabulary, context: int, *, in_steps: bool = False
) -> Prompt:
    """`in_steps` cuts more than it must, so that the next few prompts start at the same token."""
    (memory,), unread_memory = _overflowing_end([request.memory], vocabulary, context)
    if unread_memory:
        length = unread_memory + len(encode([memory], vocabulary, add_bos=False))
        raise PromptTooLong(length, context, "The memory alone", is_estimate=True)
    pieces, unread = _overflowing_end(request.prompt, vocabulary, context)
    if memory and pieces and isinstance(pieces[0], str):
        pieces = (request.memory + pieces[0], *pieces[1:])
    elif memory:
        pieces = (memory, *pieces)
    encoded = encode(pieces, vocabulary, add_bos=request.add_bos)
    if not encoded:
        if vocabulary.bos is None:
            raise RequestError("is empty, and this model has no token to start from", "prompt")
        encoded = [vocabulary.bos]
    tokens = np.array(encoded, np.int32)
    if request.cut_overflow:
        tokens = _cut_oldest(tokens, request, vocabulary, context, in_steps=in_steps)
    if len(tokens) >= context:
        raise PromptTooLong(len(tokens) + unread, context, is_estimate=unread > 0)
    if len(tokens) > (request.context_limit or context):
        warn_once("A prompt is longer than its request's context size, and is evaluated whole.")
    return Prompt(tokens, len(encoded) - len(tokens) + unread)


def _cut_oldest(
    tokens: Tokens, request: EngineRequest, vocabulary: Vocabulary, context: int, *, in_steps: bool
) -> Tokens:
    room = request.prompt_room(context)
    if len(tokens) <= room:
        return tokens
    head = np.array(encode([request.memory], vocabulary, add_bos=request.add_bos), np.int32)
    if len(head) >= room:
        limit = request.usable(context)
        if len(tokens) < limit:
            return tokens
        raise PromptTooLong(len(head), limit, "The memory alone")
    # Where the memory's last token merged with the prompt's first, the merged one is history.
    history = tokens[shared_prefix_length(head, tokens) :]
    history = history[len(head) - room :]
    step = int(STEP_SHARE * len(history))
    if in_steps and step > WINDOW:
        # Chosen by the text itself, so it holds even if the frontend drops old messages too.
        history = history[int(window_hashes(history[: step + WINDOW]).argmin()) :]
    return np.concatenate([head, history])
