"""SillyTavern's chat files. Fields that Tapster has no use for are kept, and exported again."""

import base64
import io
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Annotated, Any

from pydantic import BeforeValidator

from tapster.native.chat import Role
from tapster.native.errors import RequestError
from tapster.presets.files.lenient import Lenient, folded, picked
from tapster.presets.files.lorebooks import Count
from tapster.presets.settings.forms import Json
from tapster.webui.chats.pictures import as_jpeg
from tapster.webui.chats.records import Chat, Line, Member, Swipe, TurnOrder
from tapster.webui.limits import MOST_NOTE_DEPTH, MOST_ROW_BYTES

_OURS = {"mes", "swipes", "swipeid", "isuser", "issystem", "hasownname"}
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
    has_own_name: bool = False


class _Note(Lenient):
    note_prompt: str = ""
    note_depth: Count = 4


class _Member(Lenient):
    name: str = ""
    is_muted: bool = False


class _Own(Lenient):
    """What SillyTavern has no field for. It keeps this table among the chat's metadata."""

    title: str = ""
    model: str = ""
    members: tuple[_Member, ...] = ()
    turn_order: TurnOrder = "all"
    is_story: bool = False
    system: str = ""
    settings: dict[str, str] = {}  # noqa: RUF012
    sampler: str = ""
    lorebooks: tuple[str, ...] = ()
    # By their names, which another data folder may know too.
    character: str = ""
    persona: str = ""


def _read(model: type[Any], table: Any) -> Any:
    fields = folded(table)
    # `picked` passes over empty text, which is a message too.
    empty = {"mes": ""} if fields.get("mes") == "" else {}
    return model.model_validate(picked(fields, dict.fromkeys(model.model_fields, ())) | empty)


def _refusal(number: int, cause: str) -> RequestError:
    return RequestError(f"Line {number} of the chat file {cause}. Nothing was imported.")


def _rows(raw: bytes) -> Iterator[tuple[int, Json]]:
    for number, line in enumerate(io.BytesIO(raw), 1):
        if len(line) > MOST_ROW_BYTES:
            raise _refusal(number, f"is over the limit of {MOST_ROW_BYTES >> 20} MiB")
        try:
            row = json.loads(line.decode("utf-8-sig").strip() or "{}")
            if b"\\ud" in line.lower():
                # Half an emoji cannot be stored.
                row = json.loads(json.dumps(row, ensure_ascii=False).encode(errors="replace"))
        except UnicodeDecodeError as error:
            raise _refusal(number, "is not UTF-8 text, as SillyTavern's .jsonl is") from error
        except (ValueError, RecursionError) as error:
            raise _refusal(number, "is not JSON") from error
        if not isinstance(row, dict):
            raise _refusal(number, "is no message")
        if row:
            yield number, row


@dataclass(frozen=True)
class ChatLines:
    """A file's messages. They are parsed as they are asked for, so few are in memory at once."""

    raw: bytes
    has_header: bool
    # Without this, only a hidden row and one that is marked so keep their names.
    keeps_names: bool

    def __iter__(self) -> Iterator[Line]:
        for number, raw in islice(_rows(self.raw), self.has_header, None):
            row: _Row = _read(_Row, raw)
            line = _line(number, row, raw)
            is_named = self.keeps_names or line.is_hidden or row.has_own_name
            yield line if is_named else replace(line, speaker="")


def read_chat(raw: bytes, character: str, title: str) -> tuple[Chat, ChatLines]:
    """The chat's persona, members and `character_name` are names, for the importer to look up."""
    rows = (row for _, row in _rows(raw))
    if not (first := next(rows, None)):
        raise RequestError("The chat file is empty.")
    top = folded(first)
    has_header = "mes" not in top and not top.keys().isdisjoint({"username", "chatmetadata"})
    said = (_read(_Row, row) for row in (rows if has_header else chain([first], rows)))
    names = (row.name for row in said if _role(row) == "assistant" and not row.is_system)
    speakers = list(dict.fromkeys(names))
    metadata = folded(top.get("chatmetadata"))
    note, own = _read(_Note, metadata), _read(_Own, metadata.get("tapster"))
    is_ours = "tapster" in metadata
    is_foreign_group = len(speakers) > 1 and not is_ours
    members = [_Member(name=name) for name in speakers] if is_foreign_group else own.members
    chat = Chat(
        character=character,
        title=own.title or title,
        note=note.note_prompt,
        note_depth=min(note.note_depth, MOST_NOTE_DEPTH),
        imported=first if has_header else {},
        character_name=own.character if is_ours else next(iter(speakers), ""),
        members=tuple(Member("", member.name, member.is_muted) for member in members),
        variables={name: str(value) for name, value in _table(metadata.get("variables")).items()},
        **own.model_dump(exclude={"title", "members", "character"}),
    )
    return chat, ChatLines(raw, has_header, keeps_names=bool(members))


def _role(row: _Row) -> Role:
    is_narrator = folded(row.extra).get("type") == "narrator"
    return "user" if row.is_user else "system" if is_narrator else "assistant"


def _line(number: int, row: _Row, raw: Json) -> Line:
    if row.mes is None:
        raise _refusal(number, "has no text (mes)")
    texts = [text or "" for text in row.swipes]
    infos = [folded(info).get("extra") for info in row.swipe_info] + [None] * len(texts)
    swipes = [Swipe(text, _reasoning(extra)) for text, extra in zip(texts, infos, strict=False)]
    chosen = min(row.swipe_id, len(swipes))
    # The message itself is newer than its copy among the swipes.
    swipes[chosen : chosen + 1] = [Swipe(row.mes, _reasoning(row.extra))]
    imported = {key: value for key, value in raw.items() if _OURS.isdisjoint(folded({key: 0}))}
    pictures, others = _pictures(_table(raw.get("extra")).get("media"))
    if pictures:
        imported["extra"] = raw["extra"] | {"media": others}
    return Line(
        role=_role(row),
        swipes=tuple(swipes),
        chosen=chosen,
        speaker="" if row.is_user else row.name,
        is_hidden=row.is_system,
        sent=time.time(),
        imported=imported,
        pictures=pictures,
    )


def _pictures(media: Any) -> tuple[tuple[bytes, ...], list[Any]]:
    """Those that are inside the file, and the rest, which point into SillyTavern's folders."""
    pictures, others = [], []
    for item in media if isinstance(media, list) else ():
        start, _, encoded = str(_table(item).get("url")).partition(";base64,")
        with suppress(ValueError, RequestError):
            if start.startswith("data:image/"):
                pictures.append(as_jpeg(base64.b64decode(encoded)))
                continue
        others.append(item)
    return tuple(pictures), others


def _reasoning(extra: Any) -> str:
    reasoning = folded(extra).get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def write_chat(chat: Chat, lines: Iterable[Line], names: dict[str, str]) -> bytes:
    """The chat's persona, members and `character_name` are names, as `read_chat` gives them."""
    own = {name: value for name, value in vars(chat).items() if name in _Own.model_fields} | {
        "character": chat.character_name,
        "members": [{"name": member.name, "is_muted": member.is_muted} for member in chat.members],
    }
    metadata = {"note_prompt": chat.note, "note_depth": chat.note_depth, "tapster": own}
    metadata |= {"variables": chat.variables} if chat.variables else {}
    header = {"user_name": names["user"], "character_name": names["char"], **chat.imported}
    header["chat_metadata"] = _table(header.get("chat_metadata")) | metadata
    file = io.BytesIO()
    for row in chain([header], (_row(line, names) for line in lines)):
        file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
    return file.getvalue()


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
    if line.speaker and not line.is_hidden:
        row |= {"name": line.speaker, "has_own_name": True}
    if line.pictures:
        _, others = _pictures(row["extra"].get("media"))
        urls = (f"data:image/jpeg;base64,{base64.b64encode(p).decode()}" for p in line.pictures)
        row["extra"]["media"] = [*others, *({"type": "image", "url": url} for url in urls)]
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
