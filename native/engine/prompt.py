"""The tokens that a request's prompt evaluates, cut to fit where the request allows it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tapster.native.arrays import Tokens, shared_prefix_length
from tapster.native.errors import PromptTooLong, RequestError
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.request import EngineRequest, Piece
from tapster.native.warn_once import warn_once


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    cut_tokens: int = 0


def encode(
    pieces: Sequence[Piece], vocabulary: Vocabulary, *, add_bos: bool, parse_special: bool = True
) -> list[int]:
    """A prompt that starts with text starts with one BOS; one that starts with an id is as sent."""
    vocabulary.check([piece for piece in pieces if isinstance(piece, int)], "prompt")
    tokens: list[int] = []
    for piece in pieces:
        if isinstance(piece, str):
            tokens += vocabulary.tokenize(piece, parse_special=parse_special)
        else:
            tokens.append(piece)
    starts_with_text = not pieces or isinstance(pieces[0], str)
    bos = vocabulary.bos
    if add_bos and starts_with_text and vocabulary.adds_bos and bos is not None:
        spelled = next((i for i, token in enumerate(tokens) if token != bos), len(tokens))
        return [bos, *tokens[spelled:]]
    return tokens


def fit_prompt(request: EngineRequest, vocabulary: Vocabulary, context: int) -> Prompt:
    pieces, memory = request.prompt, request.memory
    if memory and pieces and isinstance(pieces[0], str):
        pieces = (memory + pieces[0], *pieces[1:])
    elif memory:
        pieces = (memory, *pieces)
    encoded = encode(pieces, vocabulary, add_bos=request.add_bos)
    if not encoded:
        if vocabulary.bos is None:
            raise RequestError("is empty, and this model has no token to start from", "prompt")
        encoded = [vocabulary.bos]
    prompt = Prompt(np.array(encoded, np.int32))
    if request.cut_overflow:
        prompt = _cut_oldest(prompt.tokens, request, vocabulary, context)
    if len(prompt.tokens) >= context:
        raise PromptTooLong(len(prompt.tokens), context)
    if len(prompt.tokens) > (request.context_limit or context):
        warn_once("A prompt is longer than its request's context size, and is evaluated whole.")
    return prompt


def _cut_oldest(
    tokens: Tokens, request: EngineRequest, vocabulary: Vocabulary, context: int
) -> Prompt:
    room = request.prompt_room(context)
    if len(tokens) <= room:
        return Prompt(tokens)
    head = np.array(encode([request.memory], vocabulary, add_bos=request.add_bos), np.int32)
    if len(head) >= room:
        limit = request.usable(context)
        if len(tokens) < limit:
            return Prompt(tokens)
        raise PromptTooLong(len(head), limit, "The memory alone")
    # Where the memory's last token merged with the prompt's first, the merged one is history.
    history = tokens[shared_prefix_length(head, tokens) :]
    kept = np.concatenate([head, history[len(head) - room :]])
    return Prompt(kept, len(tokens) - len(kept))
