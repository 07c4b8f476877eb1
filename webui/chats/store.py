"""Reads and writes whole chats. Long ones are written and deleted a part at a time."""

import json
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, fields, replace
from typing import Any

from tapster.native.errors import Unavailable
from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.database import Database
from tapster.webui.chats.lines import Lines, insert_line, touch
from tapster.webui.chats.personas import Personas
from tapster.webui.chats.pictures import Pictures
from tapster.webui.chats.records import Chat, Line, Member

_COLUMNS = [field.name for field in fields(Chat)]
_JSON_COLUMNS = ("imported", "members", "settings", "lorebooks", "variables")
_PART_LINES, _PART_CHARACTERS = 50, 200_000


class NoSuchChat(HttpError):
    def __init__(self) -> None:
        super().__init__(404, "There is no such chat. It may have been deleted.")


def _chat(row: sqlite3.Row) -> Chat:
    values = {name: row[name] for name in _COLUMNS}
    values |= {name: json.loads(row[name]) for name in _JSON_COLUMNS}
    values["members"] = tuple(Member(**member) for member in values["members"])
    values["lorebooks"] = tuple(values["lorebooks"])
    values["is_story"] = bool(values["is_story"])
    return Chat(**values)


def _row(chat: Chat) -> dict[str, Any]:
    encoded = {name: json.dumps(getattr(chat, name), default=asdict) for name in _JSON_COLUMNS}
    return vars(chat) | encoded


def _read(sql: sqlite3.Connection, chat_id: str) -> Chat:
    if row := sql.execute("SELECT * FROM chats WHERE id = ? AND is_whole", (chat_id,)).fetchone():
        return _chat(row)
    raise NoSuchChat


def _parts(lines: Iterable[Line]) -> Iterator[list[Line]]:
    part, size = [], 0
    for position, line in enumerate(lines):
        part.append(replace(line, position=position))
        size += sum(len(swipe.text) for swipe in line.swipes) + sum(map(len, line.pictures))
        if len(part) >= _PART_LINES or size >= _PART_CHARACTERS:
            yield part
            part, size = [], 0
    yield part


class ChatStore:
    """A chat that is not whole, because it is being made or deleted, is seen nowhere."""

    def __init__(self, database: Database) -> None:
        self.database, self.transaction = database, database.transaction
        self.lines, self.pictures = Lines(database), Pictures(database)
        self.personas = Personas(database)
        self._opened = time.time()

    def chats(self, most: int = -1) -> list[Chat]:
        """The latest first."""
        with self.transaction() as sql:
            query = "SELECT * FROM chats WHERE is_whole ORDER BY updated DESC LIMIT ?"
            rows = sql.execute(query, (most,)).fetchall()
        return list(map(_chat, rows))

    def chat(self, chat_id: str) -> Chat:
        with self.transaction() as sql:
            return _read(sql, chat_id)

    def find(self, chat_id: str) -> Chat | None:
        with suppress(NoSuchChat):
            return self.chat(chat_id)
        return None

    def imported_from(self, origin: str) -> Chat | None:
        with self.transaction() as sql:
            query = "SELECT * FROM chats WHERE origin = ? AND is_whole"
            return next(map(_chat, sql.execute(query, (origin,)).fetchall()), None)

    def create(self, chat: Chat, lines: Iterable[Line], updated: float = 0) -> Chat:
        """If the chat brings an id that exists, nothing is made a second time."""
        chat = replace(chat, id=chat.id or secrets.token_hex(8), updated=time.time())
        columns, values = ", ".join(_COLUMNS), ", ".join(f":{name}" for name in _COLUMNS)
        with self.transaction() as sql:
            query = f"INSERT OR IGNORE INTO chats ({columns}, is_whole) VALUES ({values}, 0)"
            if not sql.execute(query, _row(chat)).rowcount:
                return chat
        try:
            for part in _parts(lines):
                with self.transaction() as sql:
                    for line in part:
                        insert_line(sql, chat.id, line)
            with self.transaction() as sql:
                query = "UPDATE chats SET is_whole = 1, updated = ? WHERE id = ?"
                sql.execute(query, (updated or chat.updated, chat.id))
        except BaseException:
            with suppress(Unavailable):
                self.delete(chat.id)
            raise
        self.database.keep_reserve()
        return chat

    def change(self, chat_id: str, changed: Callable[[Chat], Chat]) -> Chat:
        """Nothing comes between reading the chat and writing what `changed` makes of it."""
        assignments = ", ".join(f"{name} = :{name}" for name in _COLUMNS)
        with self.transaction() as sql:
            chat = changed(_read(sql, chat_id))
            sql.execute(f"UPDATE chats SET {assignments} WHERE id = :id", _row(chat))
            touch(sql, chat_id)
        return chat

    def delete(self, chat_id: str) -> None:
        try:
            self._delete(chat_id)
        except Unavailable:
            self.database.spend_reserve()
            self.database.empty_log()
            self._delete(chat_id)
            self.database.keep_reserve()

    def _delete(self, chat_id: str) -> None:
        with self.transaction() as sql:
            sql.execute("UPDATE chats SET is_whole = 0 WHERE id = ?", (chat_id,))
        some = "DELETE FROM messages WHERE id IN (SELECT id FROM messages WHERE chat = ? LIMIT ?)"
        count = _PART_LINES
        while count:
            with self.transaction() as sql:
                count = sql.execute(some, (chat_id, _PART_LINES)).rowcount
        with self.transaction() as sql:
            sql.execute("DELETE FROM pictures WHERE chat = ?", (chat_id,))
            sql.execute("DELETE FROM chats WHERE id = ?", (chat_id,))
        self.database.empty_log()

    def leftovers(self) -> list[Chat]:
        """The chats that an earlier run was making or deleting when it ended."""
        with self.transaction() as sql:
            query = "SELECT * FROM chats WHERE NOT is_whole AND updated < ?"
            return list(map(_chat, sql.execute(query, (self._opened,))))
