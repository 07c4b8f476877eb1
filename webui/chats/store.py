"""Reads and writes chats. No call but an export's takes longer for a longer chat."""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.database import Database
from tapster.webui.chats.records import Chat, Figures, Line, Swipe

# Prompts are large, so only the latest replies keep theirs.
INSPECTIONS_KEPT = 200
_PAGE = 64
_END = 2**62
_LINES = """
    SELECT m.*, s.text, s.reasoning, s.figures FROM ({}) AS m
    JOIN swipes AS s ON s.message = m.id ORDER BY m.position, s.number
"""


def _chat(row: sqlite3.Row) -> Chat:
    return Chat(**{**dict(row), "imported": json.loads(row["imported"])})


def _line(rows: list[sqlite3.Row]) -> Line:
    swipes = tuple(
        Swipe(
            row["text"],
            row["reasoning"],
            row["figures"] and Figures.model_validate_json(row["figures"]),
        )
        for row in rows
    )
    first = rows[0]
    plain = {name: first[name] for name in ("role", "chosen", "speaker", "sent", "id", "position")}
    return Line(
        swipes=swipes,
        is_hidden=bool(first["is_hidden"]),
        imported=json.loads(first["imported"]),
        **plain,
    )


class ChatStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._transaction = database.transaction

    def settings(self) -> dict[str, str]:
        with self._transaction() as sql:
            return {row["name"]: row["value"] for row in sql.execute("SELECT * FROM settings")}

    def save_settings(self, **values: str) -> None:
        with self._transaction() as sql:
            sql.executemany("REPLACE INTO settings VALUES (?, ?)", values.items())

    def chats(self, character: str | None = None) -> list[Chat]:
        """The latest first."""
        query = "SELECT * FROM chats WHERE coalesce(?, character) = character ORDER BY updated DESC"
        with self._transaction() as sql:
            return list(map(_chat, sql.execute(query, (character,))))

    def chat(self, chat_id: str) -> Chat:
        with self._transaction() as sql:
            if row := sql.execute("SELECT * FROM chats WHERE id = ?", (chat_id,)).fetchone():
                return _chat(row)
        raise HttpError(404, "There is no such chat. It may have been deleted.")

    def create(self, chat: Chat, lines: Iterable[Line]) -> Chat:
        chat = replace(chat, id=secrets.token_hex(8), updated=time.time())
        with self._transaction() as sql:
            sql.execute(
                "INSERT INTO chats VALUES "
                "(:id, :character, :title, :model, :note, :note_depth, :updated, :imported)",
                vars(chat) | {"imported": json.dumps(chat.imported)},
            )
            for position, line in enumerate(lines):
                _insert(sql, chat.id, replace(line, position=position))
        return chat

    def update(self, chat: Chat) -> None:
        with self._transaction() as sql:
            sql.execute(
                "UPDATE chats SET title = :title, model = :model, note = :note, "
                "note_depth = :note_depth WHERE id = :id",
                vars(chat),
            )

    def delete(self, chat_id: str) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM chats WHERE id = ?", (chat_id,))
        self._database.erase_deleted()

    def lines(self, chat_id: str, count: int = _END, before: int = _END) -> list[Line]:
        """The last `count` ahead of the position `before`, oldest first."""
        chosen = (
            "SELECT * FROM messages WHERE chat = ? AND position < ? ORDER BY position DESC LIMIT ?"
        )
        return self._read(chosen, chat_id, before, count)

    def backwards(self, chat_id: str) -> Iterator[Line]:
        before = _END
        while page := self.lines(chat_id, _PAGE, before):
            yield from reversed(page)
            before = page[0].position

    def line(self, chat_id: str, line_id: int) -> Line | None:
        found = self._read(
            "SELECT * FROM messages WHERE chat = ? AND id = ?", chat_id, min(line_id, _END)
        )
        return next(iter(found), None)

    def _read(self, chosen: str, *values: object) -> list[Line]:
        with self._transaction() as sql:
            rows = sql.execute(_LINES.format(chosen), values)
            return [_line(list(group)) for _, group in groupby(rows, lambda row: row["id"])]

    def append(self, chat_id: str, line: Line) -> int:
        with self._transaction() as sql:
            query = "SELECT coalesce(max(position) + 1, 0) FROM messages WHERE chat = ?"
            (position,) = sql.execute(query, (chat_id,)).fetchone()
            _touch(sql, chat_id)
            return _insert(sql, chat_id, replace(line, position=position, sent=time.time()))

    def choose(self, chat_id: str, line_id: int, number: int, swipe: Swipe | None = None) -> None:
        """With `swipe`, also writes that version."""
        with self._transaction() as sql:
            sql.execute("UPDATE messages SET chosen = ? WHERE id = ?", (number, line_id))
            if swipe:
                _write_swipe(sql, line_id, number, swipe)
            _touch(sql, chat_id)

    def delete_line(self, chat_id: str, line_id: int) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM messages WHERE chat = ? AND id = ?", (chat_id, line_id))
            _touch(sql, chat_id)

    def save_inspection(
        self, line_id: int, number: int, prompt: str, lore: list[tuple[str, str]]
    ) -> None:
        with self._transaction() as sql:
            query = "REPLACE INTO inspections (message, number, prompt, lore) VALUES (?, ?, ?, ?)"
            latest = sql.execute(query, (line_id, number, prompt, json.dumps(lore))).lastrowid
            sql.execute("DELETE FROM inspections WHERE id <= ? - ?", (latest, INSPECTIONS_KEPT))

    def inspection(self, line: Line) -> tuple[str, list[tuple[str, str]]] | None:
        """The chosen version's prompt, and the title and text of each lore entry in it."""
        with self._transaction() as sql:
            query = "SELECT prompt, lore FROM inspections WHERE message = ? AND number = ?"
            row = sql.execute(query, (line.id, line.chosen)).fetchone()
        return (row["prompt"], json.loads(row["lore"])) if row else None


def _touch(sql: sqlite3.Connection, chat_id: str) -> None:
    # Always later than before, even on a coarse clock: a page compares it to learn of a change.
    sql.execute(
        "UPDATE chats SET updated = max(?, updated + 0.001) WHERE id = ?", (time.time(), chat_id)
    )


def _insert(sql: sqlite3.Connection, chat_id: str, line: Line) -> int:
    line_id = sql.execute(
        "INSERT INTO messages VALUES "
        "(NULL, :chat, :position, :role, :chosen, :speaker, :is_hidden, :sent, :imported)",
        vars(line) | {"chat": chat_id, "imported": json.dumps(line.imported)},
    ).lastrowid
    assert line_id
    for number, swipe in enumerate(line.swipes):
        _write_swipe(sql, line_id, number, swipe)
    return line_id


def _write_swipe(sql: sqlite3.Connection, line_id: int, number: int, swipe: Swipe) -> None:
    figures = swipe.figures and swipe.figures.model_dump_json()
    sql.execute(
        "REPLACE INTO swipes VALUES (?, ?, ?, ?, ?)",
        (line_id, number, swipe.text, swipe.reasoning, figures),
    )
