"""Reads and writes a chat's messages. No transaction takes longer for a longer chat."""

import json
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.database import Database
from tapster.webui.chats.records import Figures, Line, Swipe

# Prompts are large, so only the latest replies keep theirs.
INSPECTIONS_KEPT = 200
END = 2**62
_PAGE = 64
_OPENING = 8
_PLAIN_COLUMNS = ("role", "chosen", "speaker", "character", "sent", "receipt", "position")
_LINES = """
    SELECT m.*, s.text, s.reasoning, s.figures, s.model, s.variables,
        (SELECT group_concat(id) FROM pictures WHERE message = m.id) AS pictures
    FROM (SELECT * FROM messages WHERE chat = ? AND {}) AS m
    JOIN swipes AS s ON s.message = m.id ORDER BY m.position, s.number
"""
# A prompt, and the title and text of each lore entry in it.
Inspection = tuple[str, list[tuple[str, str]]]


def _line(rows: list[sqlite3.Row]) -> Line:
    swipes = tuple(
        Swipe(
            row["text"],
            row["reasoning"],
            row["figures"] and Figures.model_validate_json(row["figures"]),
            row["model"],
            row["variables"] and json.loads(row["variables"]),
        )
        for row in rows
    )
    first = rows[0]
    return Line(
        swipes=swipes,
        is_hidden=bool(first["is_hidden"]),
        imported=json.loads(first["imported"]),
        picture_ids=tuple(sorted(json.loads(f"[{first['pictures'] or ''}]"))),
        **{name: first[name] for name in (*_PLAIN_COLUMNS, "id")},
    )


class Lines:
    def __init__(self, database: Database) -> None:
        self._database, self._transaction = database, database.transaction

    def last(self, chat_id: str, count: int, before: int = END) -> list[Line]:
        """The last `count` ahead of the position `before`, oldest first."""
        return self._read("position < ? ORDER BY position DESC LIMIT ?", chat_id, before, count)

    def first(self, chat_id: str, count: int, after: int = -1) -> list[Line]:
        return self._read("position > ? ORDER BY position LIMIT ?", chat_id, after, count)

    def backwards(self, chat_id: str) -> Iterator[Line]:
        before = END
        while page := self.last(chat_id, _PAGE, before):
            yield from reversed(page)
            before = page[0].position

    def forwards(self, chat_id: str) -> Iterator[Line]:
        after = -1
        while page := self.first(chat_id, _PAGE, after):
            yield from page
            after = page[-1].position

    def find(self, chat_id: str, line_id: int) -> Line | None:
        return next(iter(self._read("id = ?", chat_id, line_id)), None)

    def require(self, chat_id: str, line_id: int) -> Line:
        if line := self.find(chat_id, line_id):
            return line
        raise HttpError(404, "That message has been deleted.")

    def _read(self, condition: str, chat_id: str, *numbers: int) -> list[Line]:
        values = (chat_id, *(min(number, END) for number in numbers))
        with self._transaction() as sql:
            rows = sql.execute(_LINES.format(condition), values).fetchall()
        return [_line(list(group)) for _, group in groupby(rows, lambda row: row["id"])]

    def append(self, chat_id: str, line: Line) -> int:
        """Its `picture_ids` name pictures that were waiting for it."""
        with self._transaction() as sql:
            query = "SELECT coalesce(max(position) + 1, 0) FROM messages WHERE chat = ?"
            (position,) = sql.execute(query, (chat_id,)).fetchone()
            _rewritten(sql, chat_id)
            line_id = insert_line(sql, chat_id, replace(line, position=position, sent=time.time()))
            attached = [(line_id, picture_id) for picture_id in line.picture_ids]
            sql.executemany("UPDATE pictures SET message = ? WHERE id = ?", attached)
            return line_id

    def choose(self, chat_id: str, line_id: int, number: int, swipe: Swipe | None = None) -> None:
        """With `swipe`, also writes that version."""
        with self._transaction() as sql:
            sql.execute("UPDATE messages SET chosen = ? WHERE id = ?", (number, line_id))
            if swipe:
                _write_swipe(sql, line_id, number, swipe)
            (_rewritten if swipe else touch)(sql, chat_id)

    def delete(self, chat_id: str, line: Line) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM messages WHERE chat = ? AND id = ?", (chat_id, line.id))
            _rewritten(sql, chat_id)

    def last_words(self, chat_id: str) -> str:
        """The start of the last message."""
        query = """
            SELECT substr(s.text, 1, 300) FROM messages AS m
            JOIN swipes AS s ON s.message = m.id AND s.number = m.chosen
            WHERE m.chat = ? ORDER BY m.position DESC LIMIT 1
        """
        with self._transaction() as sql:
            return "".join(row[0] for row in sql.execute(query, (chat_id,)))

    def forget_prompts(self, chat_id: str, line: Line) -> None:
        """Those that may quote the message as it was. Its own does if it was continued."""
        query = """
            DELETE FROM inspections WHERE (
                SELECT chat = ? AND (position > ? OR id = ? AND instr(inspections.prompt, ?))
                FROM messages WHERE id = inspections.message
            )
        """
        with self._transaction() as sql:
            for swipe in line.swipes:
                opening = swipe.text.strip()[:_OPENING]
                sql.execute(query, (chat_id, line.position, line.id, opening))
        self._database.empty_log()

    def save_inspection(self, line_id: int, number: int, inspection: Inspection) -> None:
        prompt, lore = inspection
        with self._transaction() as sql:
            query = "REPLACE INTO inspections (message, number, prompt, lore) VALUES (?, ?, ?, ?)"
            latest = sql.execute(query, (line_id, number, prompt, json.dumps(lore))).lastrowid
            sql.execute("DELETE FROM inspections WHERE id <= ? - ?", (latest, INSPECTIONS_KEPT))

    def inspection(self, line: Line) -> Inspection | None:
        """Of the chosen version."""
        with self._transaction() as sql:
            query = "SELECT prompt, lore FROM inspections WHERE message = ? AND number = ?"
            row = sql.execute(query, (line.id, line.chosen)).fetchone()
        return (row["prompt"], json.loads(row["lore"])) if row else None


def touch(sql: sqlite3.Connection, chat_id: str) -> None:
    # Always later than before, even on a coarse clock.
    sql.execute(
        "UPDATE chats SET updated = max(?, updated + 0.001) WHERE id = ?", (time.time(), chat_id)
    )


def _rewritten(sql: sqlite3.Connection, chat_id: str) -> None:
    sql.execute("UPDATE chats SET greeted = '' WHERE id = ?", (chat_id,))
    touch(sql, chat_id)


def insert_line(sql: sqlite3.Connection, chat_id: str, line: Line) -> int:
    columns = (*_PLAIN_COLUMNS, "is_hidden", "chat", "imported")
    line_id = sql.execute(
        f"INSERT INTO messages ({', '.join(columns)}) VALUES (:{', :'.join(columns)})",
        vars(line) | {"chat": chat_id, "imported": json.dumps(line.imported)},
    ).lastrowid
    assert line_id
    for number, swipe in enumerate(line.swipes):
        _write_swipe(sql, line_id, number, swipe)
    for jpeg in line.pictures:
        sql.execute("INSERT INTO pictures VALUES (NULL, ?, ?, ?)", (chat_id, line_id, jpeg))
    return line_id


def _write_swipe(sql: sqlite3.Connection, line_id: int, number: int, swipe: Swipe) -> None:
    figures = swipe.figures and swipe.figures.model_dump_json()
    variables = None if swipe.variables is None else json.dumps(swipe.variables)
    sql.execute(
        "REPLACE INTO swipes VALUES (?, ?, ?, ?, ?, ?, ?)",
        (line_id, number, swipe.text, swipe.reasoning, figures, swipe.model, variables),
    )
