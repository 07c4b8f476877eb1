"""Says what changed in a prompt, in the words of whoever is chatting."""

from collections.abc import Sequence

from tapster.native.events import EDITS, Change, ChangeKind

_WORDS: dict[ChangeKind, str] = {
    "edited": "you edited a message",
    "deleted": "you deleted a message",
    "reworded": "words changed in a card, a note or lore",
    "swapped": "another speaker's card",
    "entered": "lore entered",
    "left": "lore left",
    "moved": "a note moved",
    "summary": "the summary was renewed",
    "macro": "a macro changed",
    "dropped": "old messages dropped out",
    "returned": "old messages came back",
    "tidied": "the last reply was tidied",
}
# Only these bring text of their own to evaluate.
_SIZED: tuple[ChangeKind, ...] = ("swapped", "entered", "moved", "summary", "returned")


def in_words(changes: Sequence[Change], evaluated_tokens: int) -> str:
    """An edit costs all that was evaluated, and new text costs its own length."""
    sizes = {change.kind: change.tokens for change in changes}
    edit = next((kind for kind in EDITS if kind in sizes), None)
    costs = {edit: evaluated_tokens} if edit else {kind: sizes.get(kind) for kind in _SIZED}
    parts = [
        f"{words}: {costs[kind]:,} token{'s' * (costs[kind] != 1)}" if costs.get(kind) else words
        for kind, words in _WORDS.items()
        if kind in sizes
    ]
    return f"Changes: {'; '.join(parts)}."
