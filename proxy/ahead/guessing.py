"""Guesses the next prompt, as far as the place where the user's words will go."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple, TypeVar

from tapster.native.messages import shared_start
from tapster.proxy.ahead.layout import Insertion, Layout, lay_out
from tapster.proxy.ahead.replies import learn_wrapping
from tapster.proxy.ahead.turns import Turn

MOST_GUESSES = 12
_LEAST_CHANCE = 0.01
# What a turn counts for, against the one after it.
_FADING = 0.85
# The next message may be shorter or longer than those before it.
_LENGTH_FACTORS = (0.6, 1.0, 1.4)
# A frontend may count with another tokenizer.
_MISCOUNTED_TOKENS = 64
_MARKUP = re.compile(r"(?s).*[\n:\]>]")

CountTokens = Callable[[str], int]
Option = TypeVar("Option", bound=Hashable)


class Guess(NamedTuple):
    text: str
    chance: float


class _Speaker(NamedTuple):
    head: tuple[str, ...]
    cue: str


def reply_as_message(chat: Sequence[Turn]) -> str:
    """The last reply as the frontend will send it back, or nothing if that is not known."""
    wrapping = learn_wrapping(
        [(a.cue, a.reply, b.messages[b.reply_index]) for a, b in pairwise(chat)]
    )
    last = chat[-1]
    return wrapping.message(last.cue, last.reply) if wrapping and last.reply.strip() else ""


def guess_next(chat: Sequence[Turn], count: CountTokens) -> list[Guess]:
    """The likeliest first. `chat` is its last turns in order, each holding the reply before it."""
    if not (reply := reply_as_message(chat)):
        return []
    layouts = lay_out(chat)
    history = (*layouts[-1].history, reply)
    opening, room = _user_opening(layouts), _room(chat, layouts, count)
    # Whole prompts are long, so the options are summed before any is written out.
    prompts: dict[tuple[Any, ...], float] = defaultdict(float)
    sizes = list(map(count, history))
    for (speaker, a), (insertions, b), (typed, c) in product(
        _speakers(layouts), _insertions(layouts), _typed_lengths(layouts, count)
    ):
        fixed = sum(map(count, (*speaker.head, speaker.cue, *(i.text for i in insertions))))
        dropped = _dropped(sizes, room - fixed - typed) if room else 0
        prompts[speaker.head, dropped, insertions, None if typed else speaker.cue] += a * b * c
    likeliest = sorted(prompts.items(), key=lambda item: -item[1])[:MOST_GUESSES]
    return [
        Guess(_written(head, history[dropped:], insertions, cue, opening), chance)
        for (head, dropped, insertions, cue), chance in likeliest
        if chance >= _LEAST_CHANCE
    ]


def _written(
    head: Sequence[str],
    history: Sequence[str],
    insertions: Sequence[Insertion],
    cue: str | None,
    user_opening: str,
) -> str:
    """With no cue, the user speaks first, and the text ends where that begins."""
    messages = list(history) if cue is not None else [*history, user_opening]
    ahead_of: dict[int, str] = defaultdict(str)
    for depth, text in insertions:
        ahead_of[max(0, len(messages) - depth)] += text
    body = "".join(ahead_of[number] + text for number, text in enumerate(messages))
    return "".join(head) + body + ("" if cue is None else ahead_of[len(messages)] + cue)


def _chances(weighted: Iterable[tuple[Option, float]]) -> list[tuple[Option, float]]:
    totals: dict[Option, float] = defaultdict(float)
    for option, weight in weighted:
        totals[option] += weight
    return [(option, weight / sum(totals.values())) for option, weight in totals.items()]


def _by_age(options: Sequence[Option]) -> list[tuple[Option, float]]:
    return [(option, _FADING**age) for age, option in enumerate(reversed(options))]


def _speakers(layouts: Sequence[Layout]) -> list[tuple[_Speaker, float]]:
    speakers = [_Speaker(layout.head, layout.cue) for layout in layouts]
    latest = {speaker.cue: speaker for speaker in speakers}
    # A head that came once and was replaced, as one with the time in it is, will not come again.
    seen = [s if speakers.count(s) > 1 else latest[s.cue] for s in speakers]
    followers = [later for earlier, later in pairwise(seen) if earlier.cue == seen[-1].cue]
    return _chances([*_by_age(seen), *_by_age(followers)])


def _insertions(layouts: Sequence[Layout]) -> list[tuple[tuple[Insertion, ...], float]]:
    """Each set that has been seen, and with less weight each piece of lore by itself."""
    seen = [layout.insertions for layout in layouts]
    notes = set(seen[-1]).intersection(*seen[-3:])
    alone = [
        (tuple(each for each in insertions if each in notes or each == lore), weight / 2)
        for insertions, weight in _by_age(seen)
        for lore in (None, *insertions)
        if lore not in notes
    ]
    return _chances([*_by_age(seen), *alone])


def _typed_lengths(layouts: Sequence[Layout], count: CountTokens) -> list[tuple[int, float]]:
    """In tokens. With 0, the next speaker answers and the user says nothing."""
    typed = _by_age([layout.user_message for layout in layouts[1:]])
    return _chances(
        (max(1, round(factor * count(message))) if message else 0, weight)
        for message, weight in typed
        for factor in _LENGTH_FACTORS
    )


def _user_opening(layouts: Sequence[Layout]) -> str:
    """The markup that the user's last message shares with any other."""
    typed = next((layout.user_message for layout in layouts[::-1] if layout.user_message), "")
    others = (text for layout in layouts[-2:] for text in layout.history if text != typed)
    shared = max((shared_start(typed, text) for text in others), key=len, default="")
    found = _MARKUP.match(shared)
    return found[0] if found else ""


def _room(chat: Sequence[Turn], layouts: Sequence[Layout], count: CountTokens) -> int | None:
    """The frontend's limit on a prompt's tokens, once it has been seen to drop a message."""
    lengths = [sum(map(count, turn.messages)) for turn in chat]
    # Each is a length that would have been too much.
    refused = [
        length + count(earlier.history[earlier.history.index(later.history[0]) - 1])
        for (earlier, later), length in zip(pairwise(layouts), lengths[1:], strict=True)
        if later.history and later.history[0] in earlier.history[1:]
    ]
    # If the chat has outgrown it since, the message was deleted or the limit was raised.
    if not refused or lengths[-1] > refused[-1] + _MISCOUNTED_TOKENS:
        return None
    return (max(lengths) + max(min(refused), *lengths)) // 2


def _dropped(sizes: Sequence[int], room: int) -> int:
    excess, dropped = sum(sizes) - room, 0
    while excess > 0 and dropped < len(sizes) - 1:
        excess -= sizes[dropped]
        dropped += 1
    return dropped
