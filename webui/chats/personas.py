"""Who the user can be. One persona is the usual one, with which new chats start."""

import sqlite3
from collections.abc import Callable

from tapster.webui.chats.database import Database
from tapster.webui.chats.records import Persona


def _all(sql: sqlite3.Connection) -> list[Persona]:
    rows = sql.execute("SELECT * FROM personas ORDER BY is_usual DESC, rowid")
    return [
        Persona(row["name"], row["description"], number == 0, row["id"], row["picture"])
        for number, row in enumerate(rows)
    ]


class Personas:
    def __init__(self, database: Database) -> None:
        self._database, self._transaction = database, database.transaction

    def all(self) -> list[Persona]:
        """The usual one first."""
        with self._transaction() as sql:
            return _all(sql)

    def or_usual(self, persona_id: str) -> Persona:
        personas = self.all()
        chosen = [persona for persona in personas if persona.id == persona_id]
        return [*chosen, *personas, Persona()][0]

    def change(self, persona_id: str, changed: Callable[[Persona], Persona]) -> None:
        """One that does not exist is made."""
        with self._transaction() as sql:
            known = {persona.id: persona for persona in _all(sql)}
            sql.execute(
                "INSERT INTO personas VALUES (:id, :name, :description, 0, :picture) "
                "ON CONFLICT (id) DO UPDATE "
                "SET name = :name, description = :description, picture = :picture",
                vars(changed(known.get(persona_id, Persona(id=persona_id)))),
            )

    def put(self, persona: Persona) -> None:
        self.change(persona.id, lambda _: persona)

    def make_usual(self, persona_id: str) -> None:
        """Chats that have chosen none stay with the one that they have had."""
        with self._transaction() as sql:
            for usual in _all(sql)[:1]:
                query = "UPDATE chats SET persona = ? WHERE persona = '' AND NOT is_story"
                sql.execute(query, (usual.id,))
            sql.execute("UPDATE personas SET is_usual = id = ?", (persona_id,))

    def delete(self, persona_id: str) -> None:
        with self._transaction() as sql:
            sql.execute("DELETE FROM personas WHERE id = ?", (persona_id,))
            sql.execute("UPDATE chats SET persona = '' WHERE persona = ?", (persona_id,))
        self._database.empty_log()
