"""Finds whom a message calls by name."""

import sys
from collections import Counter
from collections.abc import Sequence

import regex

from tapster.presets.files.names import folded_name

# "The" in "The Ferryman" names nobody.
_FILLERS = {"the", "of", "a", "an", "and", "de", "la", "le", "der", "die", "das", "von", "van"}
# These scripts put no spaces between words, or none before a name's ending.
_LETTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]"


def first_mentions(names: Sequence[str], text: str) -> dict[str, int]:
    """Where each is first named: in full, or by a part of the name that is nobody else's."""
    folded = {name: folded_name(name) for name in names}
    whole = set(folded.values())
    uses = Counter(part for name in whole for part in set(name.split()))
    meant = {
        part: name
        for name in whole
        for part in name.split()
        if uses[part] == 1 and len(part) > 1 and part not in _FILLERS
    } | {name: name for name in whole}
    # The longest first, so that "Ann Lee" does not call Ann.
    choices = "|".join(map(regex.escape, sorted(meant, key=len, reverse=True)))
    found: dict[str, int] = {}
    pattern = rf"(?V1)(?<!{_LETTER})(?:{choices})(?!{_LETTER})"
    for mention in regex.finditer(pattern, folded_name(text)) if meant else ():
        found.setdefault(meant[mention[0]], mention.start())
    return {name: found.get(folded[name], sys.maxsize) for name in names}
