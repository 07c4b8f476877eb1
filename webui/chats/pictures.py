"""The pictures in a chat. One that has no message yet waits for the next that is sent."""

import io
from dataclasses import replace
from typing import BinaryIO

from tapster.native.errors import RequestError
from tapster.native.pictures import read_picture
from tapster.proxy.http.errors import HttpError
from tapster.webui.chats.database import Database
from tapster.webui.chats.lines import END
from tapster.webui.chats.records import Line
from tapster.webui.limits import MOST_PICTURES

_LONGEST_SIDE = 1536
_END_OF_JPEG = b"\xff\xd9"


def _is_bare_jpeg(raw: bytes) -> bool:
    # Imported late, as most servers never see a picture.
    from PIL import Image

    with Image.open(io.BytesIO(raw)) as image:
        segments = [name for name, _ in getattr(image, "applist", ())]
        return image.format == "JPEG" and segments in ([], ["APP0"]) and raw.endswith(_END_OF_JPEG)


def as_jpeg(raw: bytes) -> bytes:
    """Upright, no larger than a model has use for, and without a photo's place and time."""
    try:
        picture = read_picture(raw)
        pixels = picture.pixels()
    except ValueError as error:
        raise RequestError(f"The picture was not added: {error}.") from error
    is_small = max(pixels.size) <= _LONGEST_SIDE
    # So that a chat's pictures lose nothing however often it is exported and imported.
    if is_small and _is_bare_jpeg(raw):
        return raw
    file = io.BytesIO()
    pixels.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    pixels.save(file, "JPEG", quality=90, comment=b"")
    return file.getvalue()


class Pictures:
    def __init__(self, database: Database) -> None:
        self._database, self._transaction = database, database.transaction

    def add(self, chat_id: str, file: BinaryIO) -> None:
        if len(self.waiting(chat_id)) >= MOST_PICTURES:
            raise RequestError(f"A message can have at most {MOST_PICTURES} pictures.")
        jpeg = as_jpeg(file.read())
        with self._transaction() as sql:
            sql.execute("INSERT INTO pictures VALUES (NULL, ?, NULL, ?)", (chat_id, jpeg))

    def waiting(self, chat_id: str) -> tuple[int, ...]:
        with self._transaction() as sql:
            query = "SELECT id FROM pictures WHERE message IS NULL AND chat = ? ORDER BY id"
            return tuple(row["id"] for row in sql.execute(query, (chat_id,)))

    def jpeg(self, chat_id: str, picture_id: int) -> bytes:
        with self._transaction() as sql:
            query = "SELECT jpeg FROM pictures WHERE chat = ? AND id = ?"
            if row := sql.execute(query, (chat_id, min(picture_id, END))).fetchone():
                return bytes(row["jpeg"])
        raise HttpError(404, "That picture has been deleted.")

    def loaded(self, chat_id: str, line: Line) -> Line:
        """The line with its pictures' files."""
        if not line.picture_ids:
            return line
        return replace(line, pictures=tuple(self.jpeg(chat_id, n) for n in line.picture_ids))

    def delete(self, chat_id: str, picture_id: int) -> int | None:
        """Returns the id of the message that had it."""
        values = (chat_id, min(picture_id, END))
        with self._transaction() as sql:
            query = "SELECT message FROM pictures WHERE chat = ? AND id = ?"
            row = sql.execute(query, values).fetchone()
            sql.execute("DELETE FROM pictures WHERE chat = ? AND id = ?", values)
        self._database.empty_log()
        return row["message"] if row else None
