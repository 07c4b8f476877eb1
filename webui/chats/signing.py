"""Opens the chats, and gives the messages of schemas 1 and 2 the names that they were shown under.

Those schemas looked a message's name up whenever it was shown.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tapster.presets.files.library import Library
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.database import Database
from tapster.webui.chats.store import ChatStore

_SIGN = """
    UPDATE messages SET speaker = ?, character = ?
    WHERE chat = ? AND role = ? AND speaker = '' AND character = ''
"""


def sign_earlier_messages(store: ChatStore, library: Library) -> None:
    if not store.database.exists:
        return
    with store.transaction() as sql:
        ids = [row["chat"] for row in sql.execute("SELECT chat FROM unsigned_chats")]
    for chat in filter(None, map(store.find, ids)):
        cast = Cast.of(chat, store, library)
        names = {"user": (cast.user, ""), "assistant": (cast.char, chat.character)}
        with store.transaction() as sql:
            sql.executemany(_SIGN, [(*who, chat.id, role) for role, who in names.items()])
            sql.execute("DELETE FROM unsigned_chats WHERE chat = ?", (chat.id,))


@contextmanager
def opened_store(library: Library) -> Iterator[ChatStore]:
    """For the command line. SQLite lets it write while a server has the file open."""
    with closing(Database(library.folder)) as database:
        store = ChatStore(database)
        sign_earlier_messages(store, library)
        yield store
