"""Tells what has become of a stored version's reply."""

import re
from typing import Literal

from tapster.native.cache.planning.changes.findings import ALIKE
from tapster.native.cache.planning.changes.words import letters, likeness, phrases
from tapster.native.message_roles import without_label
from tapster.native.messages import shared_start

Fate = Literal["kept", "tidied", "extended", "edited", "replaced"]

# A shorter reply agrees with any other by chance, and a token that was sent is shorter.
FEWEST_LETTERS = 24
_WHOLE_SENTENCE = re.compile(r"\w\W+\w+\W+\w+[.!?。！？]")


def fate_of(reply: str, message: str, following: str) -> Fate:
    """`message` stands in the reply's place. In a format of names, it may go on in `following`."""
    if reply == message:
        return "kept"
    # A frontend may add the speaker's name, or take it off.
    pairs = ((reply, message), (reply, without_label(message)), (without_label(reply), message))
    for old, new in pairs:
        written, kept = letters(old), letters(new)
        shared = len(shared_start(written, kept + letters(following)))
        if shared == len(written):
            return "extended" if len(kept) > len(written) + FEWEST_LETTERS else "tidied"
        if shared >= max(len(kept), FEWEST_LETTERS):
            # Frontends cut off an unfinished sentence, or a stop string.
            return "edited" if _WHOLE_SENTENCE.search(_after(old, shared)) else "tidied"
    return "edited" if likeness(phrases(reply), phrases(message)) >= ALIKE else "replaced"


def _after(text: str, count: int) -> str:
    """What follows its first `count` letters."""
    ends = [letter.end() for letter in re.finditer(r"[^\W_]", text)]
    return text[ends[count - 1] :]
