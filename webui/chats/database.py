"""The SQLite file: whose turn it is, its versions, and its failures in plain words.

Every call waits for the disk, so none is made on the event loop. Transactions take turns, and a
long job is made of many short ones, so a reply that is being stored never waits long.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tapster.native.errors import Unavailable
from tapster.webui.chats.migrations import MIGRATIONS

FILE_NAME = "chats.sqlite3"
# Deleting needs room too. This is twice what SQLite lets its log grow to.
_RESERVE_NAME, _RESERVE_BYTES = "chats.reserve", 8 * 2**20
_REMEDIES = {
    "SQLITE_FULL": "Free some space on that disk and try again.",
    "SQLITE_NOTADB": "Restore it from a backup, or move it away to start afresh.",
    "SQLITE_CORRUPT": "Restore it from a backup, or move it away to start afresh.",
}


class Database:
    def __init__(self, folder: Path, folder_problem: str | None = None) -> None:
        self._path, self._folder_problem = folder / FILE_NAME, folder_problem
        self._reserve = folder / _RESERVE_NAME
        self._connection: sqlite3.Connection | None = None
        self._next_in_line, self._in_use = threading.Lock(), threading.Lock()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # With one lock alone, a thread that has just let go usually gets it again.
        with self._next_in_line:
            self._in_use.acquire()
        try:
            yield
        finally:
            self._in_use.release()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._turn():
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
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
        connection = sqlite3.connect(self._path, check_same_thread=False)
        try:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise Unavailable(f"{self._path} was written by a newer Tapster. Update this one.")
            # A commit survives the process's death without waiting for the disk on every token.
            for setting in (
                "journal_mode=WAL",
                "synchronous=NORMAL",
                "foreign_keys=ON",
                "secure_delete=ON",
            ):
                connection.execute(f"PRAGMA {setting}")
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                connection.executescript(f"BEGIN; {script} PRAGMA user_version={number}; COMMIT;")
        except BaseException:
            connection.close()
            raise
        connection.row_factory = sqlite3.Row
        return connection

    def keep_reserve(self) -> None:
        """Sets room aside, if the disk has it, with which a chat can be deleted once it is full."""
        try:
            if not self._reserve.exists():
                self._reserve.write_bytes(bytes(_RESERVE_BYTES))
        except OSError:
            self.spend_reserve()

    def spend_reserve(self) -> None:
        if not self._folder_problem:
            with suppress(OSError):
                self._reserve.unlink()

    def empty_log(self) -> None:
        """The log beside the file still holds what was deleted."""
        with self.transaction() as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def exists(self) -> bool:
        return not self._folder_problem and self._path.exists()

    def copy_to(self, target: Path) -> None:
        """As it is at one moment. It reads beside the others, and so holds none of them up."""
        try:
            with closing(self._open()) as source:
                source.execute("VACUUM INTO ?", (str(target),))
        except sqlite3.Error as error:
            raise Unavailable(f"The chats in {self._path} were not copied: {error}.") from error

    def close(self) -> None:
        with self._turn():
            if self._connection:
                self._connection.close()
