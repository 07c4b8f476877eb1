"""The SQLite file: its schema, its versions, and its failures in plain words."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tapster.native.errors import Unavailable

FILE_NAME = "chats.sqlite3"
# Each brings a file from the version before to its own. Add to the list; never edit an entry.
_MIGRATIONS = (
    """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE chats (
        id TEXT PRIMARY KEY, character TEXT NOT NULL, title TEXT NOT NULL, model TEXT NOT NULL,
        note TEXT NOT NULL, note_depth INTEGER NOT NULL, updated REAL NOT NULL,
        imported TEXT NOT NULL
    );
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE, position INTEGER NOT NULL,
        role TEXT NOT NULL, chosen INTEGER NOT NULL, speaker TEXT NOT NULL,
        is_hidden INTEGER NOT NULL, sent REAL NOT NULL, imported TEXT NOT NULL,
        UNIQUE (chat, position)
    );
    CREATE TABLE swipes (
        message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE, number INTEGER NOT NULL,
        text TEXT NOT NULL, reasoning TEXT NOT NULL, figures TEXT, PRIMARY KEY (message, number)
    );
    CREATE TABLE inspections (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        message INTEGER NOT NULL REFERENCES messages ON DELETE CASCADE, number INTEGER NOT NULL,
        prompt TEXT NOT NULL, lore TEXT NOT NULL, UNIQUE (message, number)
    );
    """,
)
_REMEDIES = {
    "SQLITE_FULL": "Free some space on that disk and try again.",
    "SQLITE_NOTADB": "Restore it from a backup, or move it away to start afresh.",
    "SQLITE_CORRUPT": "Restore it from a backup, or move it away to start afresh.",
}


class Database:
    def __init__(self, folder: Path, folder_problem: str | None = None) -> None:
        self._path, self._folder_problem = folder / FILE_NAME, folder_problem
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self._connection = self._connection or self._open()
            with self._connection:
                yield self._connection
        except (sqlite3.Error, OSError) as error:
            usual = "Check that its disk has space and that the folder can be written."
            remedy = _REMEDIES.get(getattr(error, "sqlite_errorname", ""), usual)
            raise Unavailable(
                f"The chats in {self._path} cannot be used: {error}. {remedy}"
            ) from error

    def _open(self) -> sqlite3.Connection:
        if self._folder_problem:
            raise Unavailable(self._folder_problem)
        if not self._path.exists():
            self._path.touch(mode=0o600)
        connection = sqlite3.connect(self._path)
        try:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > len(_MIGRATIONS):
                raise Unavailable(f"{self._path} was written by a newer Tapster. Update this one.")
            # A commit survives the process's death without waiting for the disk on every token.
            for setting in (
                "journal_mode=WAL",
                "synchronous=NORMAL",
                "foreign_keys=ON",
                "secure_delete=ON",
            ):
                connection.execute(f"PRAGMA {setting}")
            for number, script in enumerate(_MIGRATIONS[version:], version + 1):
                connection.executescript(f"BEGIN; {script} PRAGMA user_version={number}; COMMIT;")
        except BaseException:
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        return connection

    def erase_deleted(self) -> None:
        """The log beside the file still holds what was deleted."""
        with self.transaction() as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
