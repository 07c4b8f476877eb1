"""SillyTavern's chat files. Fields that Tapster has no use for are kept, and exported again."""

import base64
import io
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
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

_OURS = {"mes", "swipes", "swipeid", "isuser", "issystem", "hasownname", "tapstercharacter"}
# In a message's "extra", the keys that each version has for itself.
_OF_A_SWIPE = ("reasoning", "model", "tapster_variables")
# Gives the picture that SillyTavern serves at an address, if that came along.
FindPicture = Callable[[str], bytes | None]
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
    send_date: str = ""
    original_avatar: str = ""
    tapster_character: str = ""


class _Note(Lenient):
    note_prompt: str = ""
    note_depth: Count = 4
    note_interval: Count = 1
    # The lorebook and the persona that are bound to the chat.
    world_info: str = ""
    persona: str = ""


class _Member(Lenient):
    name: str = ""
    is_muted: bool = False
    character: str = ""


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
    # By their names, which another data folder may know too, and by their ids.
    character: str = ""
    persona: str = ""
    character_id: str = ""
    persona_id: str = ""
    # The names of the members' cards in a group's zip, by their ids.
    avatars: dict[str, str] = {}  # noqa: RUF012


_PLAIN_FIELDS = ("model", "turn_order", "is_story", "system", "settings", "sampler")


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
class ChatFile:
    """Its characters are ids or the names of cards' files, for the importer to look up."""

    chat: Chat
    persona_name: str
    avatars: Mapping[str, str]
    is_own: bool
    has_idle_note: bool
    raw: bytes
    has_header: bool

    def lines(self, find_picture: FindPicture = lambda _: None) -> Iterator[Line]:
        """They are parsed as they are asked for, so few are in memory at once."""
        for number, raw in islice(_rows(self.raw), self.has_header, None):
            line = _line(number, _read(_Row, raw), raw, find_picture)
            yield replace(line, speaker="") if self.chat.is_story else line


def read_chat(raw: bytes, title: str) -> ChatFile:
    rows = (row for _, row in _rows(raw))
    if not (first := next(rows, None)):
        raise RequestError("The chat file is empty.")
    top = folded(first)
    has_header = "mes" not in top and not top.keys().isdisjoint({"username", "chatmetadata"})
    speakers, user = dict[str, Member](), ""
    for row in (_read(_Row, row) for row in (rows if has_header else chain([first], rows))):
        user = row.name if row.is_user else user
        if _role(row) == "assistant" and not row.is_system:
            speakers[row.original_avatar or row.name] = Member(row.original_avatar, row.name)
    metadata = folded(top.get("chatmetadata"))
    note, own = _read(_Note, metadata), _read(_Own, metadata.get("tapster"))
    if is_own := "tapster" in metadata:
        members = [Member(member.character, member.name, member.is_muted) for member in own.members]
        host = Member(own.character_id, own.character)
    else:
        named = {member.name for member in speakers.values() if member.character}
        members = [m for m in speakers.values() if m.character or m.name not in named]
        host = next(iter(members), Member("", ""))
        members *= len(members) > 1
    chat = Chat(
        character=host.character,
        character_name=host.name,
        members=tuple(members),
        title=own.title or title,
        note=note.note_prompt if note.note_interval else "",
        note_depth=min(note.note_depth, MOST_NOTE_DEPTH),
        imported=first if has_header else {},
        variables=_variables(metadata.get("variables")),
        persona=own.persona_id if is_own else note.persona,
        lorebooks=own.lorebooks if is_own else tuple(filter(None, [note.world_info])),
        **own.model_dump(include=set(_PLAIN_FIELDS)),
    )
    is_idle = bool(note.note_prompt and not note.note_interval)
    persona = own.persona if is_own else user
    return ChatFile(chat, persona, own.avatars, is_own, is_idle, raw, has_header)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _variables(table: Any) -> dict[str, str]:
    return {name: _as_text(value) for name, value in _table(table).items()}


def _role(row: _Row) -> Role:
    is_narrator = folded(row.extra).get("type") == "narrator"
    return "user" if row.is_user else "system" if is_narrator else "assistant"


def _line(number: int, row: _Row, raw: Json, find_picture: FindPicture) -> Line:
    if row.mes is None:
        raise _refusal(number, "has no text (mes)")
    texts = [text or "" for text in row.swipes]
    infos = [folded(info).get("extra") for info in row.swipe_info] + [None] * len(texts)
    swipes = [_swipe(text, extra) for text, extra in zip(texts, infos, strict=False)]
    chosen = min(row.swipe_id, len(swipes))
    # The message itself is newer than its copy among the swipes.
    swipes[chosen : chosen + 1] = [_swipe(row.mes, row.extra)]
    imported = {key: value for key, value in raw.items() if _OURS.isdisjoint(folded({key: 0}))}
    extra, sent = _table(raw.get("extra")), time.time()
    # Older releases of SillyTavern had one picture to a message.
    media = extra.get("media") or [{"type": "image", "url": extra.get("image")}]
    pictures, others = _pictures(media, find_picture)
    if pictures:
        imported["extra"] = {k: v for k, v in extra.items() if k != "image"} | {"media": others}
    with suppress(ValueError, OverflowError, OSError):
        sent = min(max(0, datetime.fromisoformat(row.send_date).timestamp()), sent)
    return Line(
        role=_role(row),
        swipes=tuple(swipes),
        chosen=chosen,
        speaker=row.name,
        character="" if row.is_user else row.tapster_character or row.original_avatar,
        is_hidden=row.is_system,
        sent=sent,
        imported=imported,
        pictures=pictures,
    )


def _pictures(media: Any, find_picture: FindPicture) -> tuple[tuple[bytes, ...], list[Any]]:
    """Those that could be read, and the entries of the rest."""
    pictures, others = [], []
    for item in media if isinstance(media, list) else ():
        start, _, encoded = str(_table(item).get("url")).partition(";base64,")
        with suppress(ValueError, RequestError):
            if start.startswith("data:image/"):
                pictures.append(as_jpeg(base64.b64decode(encoded)))
                continue
            if found := find_picture(start):
                pictures.append(as_jpeg(found))
                continue
        others.append(item)
    return tuple(pictures), others


def _swipe(text: str, extra: Any) -> Swipe:
    reasoning, model, variables = map(_table(extra).get, _OF_A_SWIPE)
    return Swipe(
        text,
        reasoning if isinstance(reasoning, str) else "",
        model=model if isinstance(model, str) else "",
        variables=None if variables is None else _variables(variables),
    )


def write_chat(
    chat: Chat,
    lines: Iterable[Line],
    names: dict[str, str],
    avatars: Mapping[str, str] | None = None,
) -> bytes:
    """`names` has those of the "char", the "user" and the chat's own "persona"."""
    own = {name: getattr(chat, name) for name in (*_PLAIN_FIELDS, "title", "lorebooks")} | {
        "character": chat.character_name,
        "character_id": chat.character,
        "persona": names.get("persona", ""),
        "persona_id": chat.persona,
        "avatars": avatars or {},
        "members": list(map(vars, chat.members)),
    }
    header = {"user_name": names["user"], "character_name": names["char"], **chat.imported}
    metadata = _table(header.get("chat_metadata")) | {"note_depth": chat.note_depth, "tapster": own}
    is_off = not _read(_Note, metadata).note_interval
    if chat.note or not is_off:
        metadata |= {"note_prompt": chat.note} | ({"note_interval": 1} if is_off else {})
    if (given := _table(metadata.get("variables"))) or chat.variables:
        # Ours are all text. One that is unchanged gets back the type that it came with.
        metadata["variables"] = {
            name: given[name] if name in given and _as_text(given[name]) == text else text
            for name, text in chat.variables.items()
        }
    header["chat_metadata"] = metadata
    file = io.BytesIO()
    for row in chain([header], (_row(line, names) for line in lines)):
        file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
    return file.getvalue()


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _with_own_extras(table: Json, swipe: Swipe) -> Json:
    extra = {k: v for k, v in _table(table.get("extra")).items() if k not in _OF_A_SWIPE}
    values = (swipe.reasoning or None, swipe.model or None, swipe.variables)
    own = {key: value for key, value in zip(_OF_A_SWIPE, values, strict=True) if value is not None}
    return table | {"extra": extra | own}


def _row(line: Line, names: dict[str, str]) -> Json:
    sent = (
        datetime.fromtimestamp(line.sent, UTC)
        .isoformat(timespec="milliseconds")
        .replace("+00:00", "Z")
    )
    name = line.speaker or names["user" if line.role == "user" else "char"]
    row = _with_own_extras({"name": name, "send_date": sent, **line.imported}, line.swipe)
    if line.character:
        row["tapster_character"] = line.character
    if line.pictures:
        _, others = _pictures(row["extra"].get("media"), lambda _: None)
        urls = (f"data:image/jpeg;base64,{base64.b64encode(p).decode()}" for p in line.pictures)
        row["extra"]["media"] = [*others, *({"type": "image", "url": url} for url in urls)]
    row |= {"is_user": line.role == "user", "is_system": line.is_hidden, "mes": line.swipe.text}
    if line.role == "assistant" or len(line.swipes) > 1:
        infos = dict(
            enumerate(row["swipe_info"] if isinstance(row.get("swipe_info"), list) else ())
        )
        row["swipes"], row["swipe_id"] = [swipe.text for swipe in line.swipes], line.chosen
        row["swipe_info"] = [
            _with_own_extras({"send_date": row["send_date"], **_table(infos.get(number))}, swipe)
            for number, swipe in enumerate(line.swipes)
        ]
    return row
