"""Finds words in the chats, by reading them. An index would be one more copy to delete from."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from tapster.webui.chats.lines import END
from tapster.webui.chats.records import Chat
from tapster.webui.chats.store import ChatStore

_AROUND = 90
_QUOTES, _APOSTROPHES = '"\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d', "'\u2018\u2019\u02bc"
_TERM = re.compile(f"[{_QUOTES}]([^{_QUOTES}]+)[{_QUOTES}]|([^\\s{_QUOTES}]+)")
_EMPHASIS = re.compile(r"\*|\b_|_\b")
_PAGE = """
    SELECT m.id, m.position, s.text FROM messages AS m
    JOIN swipes AS s ON s.message = m.id AND s.number = m.chosen
    WHERE m.chat = ? AND m.position < ? ORDER BY m.position DESC LIMIT 200
"""


@dataclass(frozen=True)
class Hit:
    chat: Chat
    # None where the title matched.
    line_id: int | None
    before: str
    found: str
    after: str


def as_read(text: str) -> str:
    """Without the marks of emphasis, which the page does not show."""
    return unicodedata.normalize("NFC", _EMPHASIS.sub("", text))


def _pattern(term: str) -> re.Pattern[str]:
    words = (re.sub(f"[{_APOSTROPHES}]", f"[{_APOSTROPHES}]", re.escape(w)) for w in term.split())
    return re.compile(r"\s+".join(words), re.IGNORECASE)


def search(store: ChatStore, query: str) -> Iterator[Hit]:
    """Titles and messages that hold every word or "quoted phrase", in any case. Latest first."""
    terms = [phrase or word for phrase, word in _TERM.findall(as_read(query))]
    patterns = [_pattern(term) for term in terms if term.strip()]
    for chat in store.chats() if patterns else ():
        for line_id, text in _texts(store, chat):
            if (first := patterns[0].search(text)) and all(p.search(text) for p in patterns[1:]):
                start, end = max(0, first.start() - _AROUND), first.end() + _AROUND
                before = "…" * (start > 0) + text[start : first.start()]
                after = text[first.end() : end] + "…" * (end < len(text))
                yield Hit(chat, line_id, before, first[0], after)


def _texts(store: ChatStore, chat: Chat) -> Iterator[tuple[int | None, str]]:
    yield None, as_read(chat.title)
    before = END
    while True:
        with store.transaction() as sql:
            rows = sql.execute(_PAGE, (chat.id, before)).fetchall()
        if not rows:
            return
        yield from ((row["id"], as_read(row["text"])) for row in rows)
        before = rows[-1]["position"]
