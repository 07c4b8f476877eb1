"""The tokens that a request's prompt evaluates, cut to fit where the request allows it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tapster.native.arrays import Tokens, shared_prefix_length
from tapster.native.cache.gallery import Gallery, SeenPicture
from tapster.native.cache.planning.matching import WINDOW, window_hashes
from tapster.native.errors import PromptTooLong, RequestError
from tapster.native.libllama.vocabulary import Vocabulary
from tapster.native.message_roles import head_of
from tapster.native.messages import MessageCutter
from tapster.native.picture_tokens import cells_of, ending_in, has_pictures
from tapster.native.pictures import MARK, MOST_PICTURES
from tapster.native.request import STEP_SHARE, EngineRequest, Piece
from tapster.native.warn_once import warn_once

# For each token of context. Prose has about four.
_CHARACTERS_TRIED = 8
# For each token of context, how far a card is looked for. One that is longer cannot fit.
_CHARACTERS_SEARCHED = 64
# A first message that takes more of the room is not taken for a card.
_MOST_OPENING_SHARE = 0.9
# Text that is cut at any character may split otherwise for a few tokens.
_UNSURE_TOKENS = 64
# The tokens of each picture, by its mark.
Marks = Mapping[str, list[int]]


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    cut_tokens: int = 0
    pictures: tuple[SeenPicture, ...] = ()

    @property
    def cells(self) -> int:
        return cells_of(self.tokens)

    @property
    def text_tokens(self) -> Tokens:
        """Without those that stand for pictures, which the vocabulary does not have."""
        return self.tokens[self.tokens >= 0]


@lru_cache(maxsize=4)
def _tokenized(text: str, vocabulary: Vocabulary, *, parse_special: bool) -> list[int]:
    """A chat is counted to see whether it fits, and then started."""
    return vocabulary.tokenize(text, parse_special=parse_special)


def forget_texts() -> None:
    _tokenized.cache_clear()


def _with_pictures(text: str, vocabulary: Vocabulary, marks: Marks) -> list[int]:
    tokens, start = list[int](), 0
    for mark in MARK.finditer(text):
        if mark[0] in marks:
            tokens += vocabulary.tokenize(text[start : mark.start()]) + marks[mark[0]]
            start = mark.end()
    return tokens + vocabulary.tokenize(text[start:])


def encode(
    pieces: Sequence[Piece],
    vocabulary: Vocabulary,
    *,
    add_bos: bool,
    parse_special: bool = True,
    marks: Marks | None = None,
) -> list[int]:
    """A prompt that starts with text starts with one BOS; one that starts with an id is as sent."""
    vocabulary.check([piece for piece in pieces if isinstance(piece, int)], "prompt")
    tokens: list[int] = []
    for piece in pieces:
        if isinstance(piece, str) and marks:
            tokens += _with_pictures(piece, vocabulary, marks)
        elif isinstance(piece, str):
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
    pieces: Sequence[Piece], vocabulary: Vocabulary, context: int, marks: Marks
) -> tuple[Sequence[Piece], int]:
    """Of a huge prompt, an ending that overflows by itself, and about how many tokens precede it.

    Any other prompt comes back whole.
    """
    whole, size = _size(pieces), _CHARACTERS_TRIED * (context + _UNSURE_TOKENS)
    while size < whole:
        ending = _ending(pieces, size)
        count = len(encode(ending, vocabulary, add_bos=False, marks=marks))
        if count > context + _UNSURE_TOKENS:
            return ending, max(1, count * (whole - size) // size)
        size *= 2
    return pieces, 0


def _seen(request: EngineRequest, gallery: Gallery | None) -> tuple[SeenPicture, ...]:
    if not request.pictures:
        return ()
    if gallery is None:
        raise RequestError(
            "The request has a picture, but this model was started without a projector to see it. "
            "Use a vision model with its --mmproj file, or send no pictures."
        )
    if request.score_prompt:
        raise RequestError("gives no logprobs for a prompt with pictures", "echo")
    # One that was cut from the chat, or that a template dropped, is neither read nor kept.
    text = request.memory + "".join(piece for piece in request.prompt if isinstance(piece, str))
    counts = Counter(mark[0] for mark in MARK.finditer(text))
    if sum(counts[mark] for mark in {picture.mark for picture in request.pictures}) > MOST_PICTURES:
        raise RequestError(f"The prompt has more than the limit of {MOST_PICTURES} pictures.")
    return tuple(gallery.see(p, request.owner) for p in request.pictures if p.mark in counts)


def fit_prompt(
    request: EngineRequest,
    vocabulary: Vocabulary,
    context: int,
    *,
    in_steps: bool = False,
    gallery: Gallery | None = None,
) -> Prompt:
    """`in_steps` cuts more than it must, so that the next few prompts start at the same token."""
    pictures = _seen(request, gallery)
    marks = {seen.picture.mark: seen.tokens.tolist() for seen in pictures}
    (memory,), unread_memory = _overflowing_end([request.memory], vocabulary, context, marks)
    if unread_memory:
        length = unread_memory + len(encode([memory], vocabulary, add_bos=False))
        raise PromptTooLong(length, context, "The memory alone", is_estimate=True)
    encoded, unread = _encoded(request.memory, request.prompt, request, vocabulary, context, marks)
    tokens, cut = np.array(encoded, np.int32), unread
    if request.cut_overflow and cells_of(tokens) > request.prompt_room(context):
        tokens, cut = _cut_oldest(
            tokens, unread, request, vocabulary, context, marks, in_steps=in_steps
        )
    if not len(tokens) or tokens[-1] < 0:
        raise RequestError("ends in a picture, and needs some text after that", "prompt")
    if cells_of(tokens) >= context:
        raise PromptTooLong(cells_of(tokens) + unread, context, is_estimate=unread > 0)
    if len(tokens) > (request.context_limit or context):
        warn_once("A prompt is longer than its request's context size, and is evaluated whole.")
    for seen in pictures:
        seen.check()
    return Prompt(tokens, cut, pictures)


def _encoded(
    head: str,
    prompt: Sequence[Piece],
    request: EngineRequest,
    vocabulary: Vocabulary,
    context: int,
    marks: Marks,
) -> tuple[list[int], int]:
    """The tokens, and about how many after the head were left out of a huge prompt."""
    pieces, unread = _overflowing_end(prompt, vocabulary, context, marks)
    if head and pieces and isinstance(pieces[0], str):
        pieces = (head + pieces[0], *pieces[1:])
    elif head:
        pieces = (head, *pieces)
    if encoded := encode(pieces, vocabulary, add_bos=request.add_bos, marks=marks):
        return encoded, unread
    if vocabulary.bos is None:
        raise RequestError("is empty, and this model has no token to start from", "prompt")
    return [vocabulary.bos], 0


def _cut_oldest(
    tokens: Tokens,
    unread: int,
    request: EngineRequest,
    vocabulary: Vocabulary,
    context: int,
    marks: Marks,
    *,
    in_steps: bool,
) -> tuple[Tokens, int]:
    """What stays, and how many tokens go."""
    cutter = MessageCutter(map(vocabulary.spelling, vocabulary.endings))
    text, rest = _apart(request, vocabulary, cutter, context, marks)
    head = np.array(encode([text], vocabulary, add_bos=request.add_bos, marks=marks), np.int32)
    room, limit, what = request.prompt_room(context), request.usable(context), "The memory"
    if text != request.memory:
        # Beside a large card, the chat and the reply share what is left.
        room, what = max(room, (cells_of(head) + limit) // 2), "The system prompt with the card"
        if unread:
            encoded, unread = _encoded(text, rest, request, vocabulary, context, marks)
            tokens = np.array(encoded, np.int32)
    if cells_of(tokens) <= room or (cells_of(head) >= room and cells_of(tokens) < limit):
        return tokens, unread
    if cells_of(head) >= room:
        what += " with its pictures" if has_pictures(head) else " alone"
        raise PromptTooLong(cells_of(head), limit, what)
    # Where the head's last token merged with the next, the merged one is history.
    history = ending_in(tokens[shared_prefix_length(head, tokens) :], room - cells_of(head))
    starts = _message_starts(history, vocabulary, cutter)
    kept = np.concatenate([head, _from_a_start(history, starts, in_steps=in_steps)])
    return kept, len(tokens) - len(kept) + unread


def _apart(
    request: EngineRequest,
    vocabulary: Vocabulary,
    cutter: MessageCutter,
    context: int,
    marks: Marks,
) -> tuple[str, Sequence[Piece]]:
    """What a cut must keep, which is the memory and any card that follows it, and the rest."""
    first, *others = request.prompt or ("",)
    if not isinstance(first, str):
        return request.memory, request.prompt
    length, is_system = head_of(first[: _CHARACTERS_SEARCHED * context], cutter)
    head = request.memory + first[:length]
    size = len(encode([head], vocabulary, add_bos=False, marks=marks))
    if is_system or size < _MOST_OPENING_SHARE * request.prompt_room(context):
        return head, (first[length:], *others)
    return request.memory, request.prompt


def _message_starts(history: Tokens, vocabulary: Vocabulary, cutter: MessageCutter) -> list[int]:
    pieces = [vocabulary.piece(token) if token >= 0 else b"?" for token in history.tolist()]
    messages = cutter.cut(b"".join(pieces).decode(errors="surrogateescape"))
    ends = np.cumsum([len(text.encode(errors="surrogateescape")) for text in messages[:-1]])
    return list(np.cumsum([0, *map(len, pieces)]).searchsorted(ends))


def _from_a_start(history: Tokens, starts: Sequence[int], *, in_steps: bool) -> Tokens:
    """Without the rest of the message that was cut through, unless that is much of the history."""
    step = int(STEP_SHARE * len(history))
    near = [start for start in starts if start <= step]
    first = near[0] if near else 0
    if in_steps and step > WINDOW:
        # Chosen by the text itself, so it holds even if the frontend drops old messages too.
        hashes = window_hashes(history[: step + WINDOW])
        first = near[hashes[near].argmin()] if len(near) > 1 else int(hashes.argmin())
    return ending_in(history, cells_of(history[first:]))
