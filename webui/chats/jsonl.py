"""SillyTavern's chat files. Fields that Tapster has no use for are kept, and exported again."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BeforeValidator

from tapster.native.errors import RequestError
from tapster.presets.files.lenient import Lenient, folded, picked
from tapster.presets.files.lorebooks import Count
from tapster.presets.settings.forms import Json
from tapster.webui.chats.records import Chat, Line, Swipe

MOST_NOTE_DEPTH = 10_000
_OURS = {"mes", "swipes", "swipeid", "isuser", "issystem"}
# Chub wraps each text in an object.
_Said = Annotated[
    str, BeforeValidator(lambda text: text.get("message") if isinstance(text, dict) else text)
]


class _Row(Lenient):
    name: str = ""
    mes: _Said | None = None
    is_user: bool = False
    is_system: bool = False
    swipes: tuple[_Said | None, ...] = ()
    swipe_id: Count = 0
    swipe_info: tuple[Any, ...] = ()
    extra: Any = None


class _Note(Lenient):
    note_prompt: str = ""
    note_depth: Count = 4


def _read(model: type[Any], table: Any) -> Any:
    fields = folded(table)
    # `picked` passes over empty text, which is a message too.
    empty = {"mes": ""} if fields.get("mes") == "" else {}
    return model.model_validate(picked(fields, dict.fromkeys(model.model_fields, ())) | empty)


def _rows(raw: bytes) -> Iterator[tuple[int, Json]]:
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            "The chat file is not UTF-8 text. Export it from SillyTavern as .jsonl."
        ) from error
    # Not splitlines: a message may hold U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                # Half an emoji cannot be stored.
                row = json.loads(
                    json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace")
                )
            except (ValueError, RecursionError) as error:
                raise RequestError(
                    f"Line {number} of the chat file is not JSON. Nothing was imported."
                ) from error
            if not isinstance(row, dict):
                raise RequestError(
                    f"Line {number} of the chat file is no message. Nothing was imported."
                )
            yield number, row


def read_chat(raw: bytes, character: str, title: str) -> tuple[Chat, list[Line]]:
    rows = [(number, row) for number, row in _rows(raw) if row]
    if not rows:
        raise RequestError("The chat file is empty.")
    top = folded(rows[0][1])
    is_header = "mes" not in top and not top.keys().isdisjoint({"username", "chatmetadata"})
    header = rows.pop(0)[1] if is_header else {}
    note = _read(_Note, top.get("chatmetadata"))
    chat = Chat(
        character, title, "", note.note_prompt, min(note.note_depth, MOST_NOTE_DEPTH), header
    )
    lines = [_line(number, row) for number, row in rows]
    if (
        len({line.speaker for line in lines if line.role == "assistant" and not line.is_hidden})
        <= 1
    ):
        lines = [line if line.is_hidden else replace(line, speaker="") for line in lines]
    return chat, lines


def _line(number: int, raw: Json) -> Line:
    row: _Row = _read(_Row, raw)
    if row.mes is None:
        raise RequestError(
            f"Line {number} of the chat file has no text (mes). Nothing was imported."
        )
    texts = [text or "" for text in row.swipes]
    infos = [folded(info).get("extra") for info in row.swipe_info] + [None] * len(texts)
    swipes = [Swipe(text, _reasoning(extra)) for text, extra in zip(texts, infos, strict=False)]
    chosen = min(row.swipe_id, len(swipes))
    # The message itself is newer than its copy among the swipes.
    swipes[chosen : chosen + 1] = [Swipe(row.mes, _reasoning(row.extra))]
    is_narrator = folded(row.extra).get("type") == "narrator"
    return Line(
        role="user" if row.is_user else "system" if is_narrator else "assistant",
        swipes=tuple(swipes),
        chosen=chosen,
        speaker="" if row.is_user else row.name,
        is_hidden=row.is_system,
        sent=time.time(),
        imported={key: value for key, value in raw.items() if _OURS.isdisjoint(folded({key: 0}))},
    )


def _reasoning(extra: Any) -> str:
    reasoning = folded(extra).get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def write_chat(chat: Chat, lines: Sequence[Line], names: dict[str, str]) -> bytes:
    note = {"note_prompt": chat.note, "note_depth": chat.note_depth}
    header = {"user_name": names["user"], "character_name": names["char"], **chat.imported}
    header["chat_metadata"] = _table(header.get("chat_metadata")) | note
    rows = [header, *(_row(line, names) for line in lines)]
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _with_reasoning(table: Json, swipe: Swipe) -> Json:
    extra = {key: value for key, value in _table(table.get("extra")).items() if key != "reasoning"}
    return table | {"extra": extra | ({"reasoning": swipe.reasoning} if swipe.reasoning else {})}


def _row(line: Line, names: dict[str, str]) -> Json:
    sent = (
        datetime.fromtimestamp(line.sent, UTC)
        .isoformat(timespec="milliseconds")
        .replace("+00:00", "Z")
    )
    name = line.speaker or names["user" if line.role == "user" else "char"]
    row = _with_reasoning({"name": name, "send_date": sent, **line.imported}, line.swipe)
    row |= {"is_user": line.role == "user", "is_system": line.is_hidden, "mes": line.swipe.text}
    if line.role == "assistant" or len(line.swipes) > 1:
        infos = dict(
            enumerate(row["swipe_info"] if isinstance(row.get("swipe_info"), list) else ())
        )
        row["swipes"], row["swipe_id"] = [swipe.text for swipe in line.swipes], line.chosen
        row["swipe_info"] = [
            _with_reasoning({"send_date": row["send_date"], **_table(infos.get(number))}, swipe)
            for number, swipe in enumerate(line.swipes)
        ]
    return row
