"""Gets the JSON, and a portrait if there is one, out of a JSON, PNG, CHARX or BYAF file."""

import base64
import io
import json
import zipfile
import zlib
from collections.abc import Container
from dataclasses import dataclass, replace

from PIL import Image, PngImagePlugin

from tapster.presets.files.lenient import folded
from tapster.presets.importing import backyard, unread
from tapster.presets.importing.pictures import IMAGE_ERRORS, as_png, as_portrait
from tapster.presets.settings.forms import Json

MOST_FILE_BYTES = 256 * 2**20
MOST_INFLATED_BYTES = 32 * 2**20
PngImagePlugin.MAX_TEXT_CHUNK = MOST_INFLATED_BYTES
PngImagePlugin.MAX_TEXT_MEMORY = 3 * MOST_INFLATED_BYTES

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ICON = "assets/icon/images/main.png"
# A PNG card needs a picture. This chunk marks the grey one that stands in for none.
_NO_PORTRAIT = "tapster-no-portrait"
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


@dataclass(frozen=True)
class Unpacked:
    container: str
    document: Json
    portrait: bytes | None = None
    # Whole sentences, on what was left behind.
    notes: tuple[str, ...] = ()


def unpack(raw: bytes) -> Unpacked:
    """Raises ValueError with the cause."""
    # A CHARX may sit behind a picture, so the zip is looked for first.
    if zipfile.is_zipfile(io.BytesIO(raw)):
        return _from_zip(raw)
    if raw.startswith(_PNG_SIGNATURE):
        return _from_png(raw)
    if reason := unread.by_start(raw):
        raise ValueError(reason)
    return Unpacked("JSON", _document(raw))


def _document(raw: bytes) -> Json:
    if len(raw) > MOST_INFLATED_BYTES:
        raise ValueError(f"its JSON is over the limit of {MOST_INFLATED_BYTES >> 20} MiB")
    try:
        document = json.loads(raw)
    except ValueError as error:
        raise ValueError(f"it is not JSON, a PNG card or a CHARX file ({error})") from error
    if isinstance(document, list) and document and all(isinstance(e, dict) for e in document):
        # JanitorAI's lorebooks are bare lists of entries.
        return {"entries": document}
    if not isinstance(document, dict):
        raise ValueError("its JSON is neither an object nor a list of lore entries")
    return document


def _from_png(raw: bytes) -> Unpacked:
    try:
        with PngImagePlugin.PngImageFile(io.BytesIO(raw)) as image:
            if image.width * image.height > (Image.MAX_IMAGE_PIXELS or 0):
                raise ValueError(f"its picture, {image.width} by {image.height}, is too large")
            chunks = {name.lower(): text for name, text in image.text.items()}
            portrait = None if _NO_PORTRAIT in chunks else as_png(image)
    except IMAGE_ERRORS as error:
        raise ValueError(f"the PNG is damaged ({error})") from error
    except ValueError as error:
        limit = f"{MOST_INFLATED_BYTES >> 20} MiB"
        raise ValueError(
            f"the PNG is past a limit, which for a card is {limit}: {error}"
        ) from error
    encoded = chunks.get("ccv3") or chunks.get("chara") or chunks.get("naidata")
    if not encoded:
        raise ValueError(unread.by_png(raw))
    if encoded.startswith("rcc||"):
        raise ValueError(unread.RISU)
    # Some editors leave the padding off.
    return Unpacked("PNG", _document(base64.b64decode(encoded + "==")), portrait)


def is_card_archive(names: Container[str]) -> bool:
    return "card.json" in names or backyard.MANIFEST in names


def _from_zip(raw: bytes) -> Unpacked:
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            if (
                (names := archive.namelist())
                and "card.json" not in names
                and is_card_archive(names)
            ):
                document, icon, notes = backyard.read(
                    lambda name: _document(_member(archive, name))
                )
                return _with_icon(Unpacked("BYAF", document, None, notes), archive, icon)
            document = _document(_member(archive, "card.json"))
            return _with_icon(Unpacked("CHARX", document), archive, _icon(document))
    except KeyError as error:
        raise ValueError(f"the zip lacks a file that it should hold ({error.args[0]})") from error
    except ZIP_ERRORS as error:
        raise ValueError(f"the zip is damaged ({error})") from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(MOST_INFLATED_BYTES + 1)


def _icon(document: Json) -> str:
    assets = folded(document.get("data")).get("assets")
    every = map(folded, assets if isinstance(assets, list) else ())
    icons = [asset for asset in every if asset.get("type") == "icon"]
    icons.sort(key=lambda icon: icon.get("name") != "main")
    return str(icons[0].get("uri")).partition("://")[2] if icons else ""


def _with_icon(unpacked: Unpacked, archive: zipfile.ZipFile, name: str) -> Unpacked:
    """The card is worth having without its picture."""
    try:
        return replace(unpacked, portrait=as_portrait(_member(archive, name))) if name else unpacked
    except (KeyError, ValueError) as error:
        cause = "it is not in the file" if isinstance(error, KeyError) else error
        return replace(unpacked, notes=(*unpacked.notes, f"It has no portrait here: {cause}."))


def png_card(document: Json, portrait: bytes | None) -> bytes:
    info = PngImagePlugin.PngInfo()
    encoded = base64.b64encode(json.dumps(document).encode()).decode()
    for name in ("chara", "ccv3") if document.get("spec") == "chara_card_v3" else ("chara",):
        info.add_text(name, encoded)
    image = Image.open(io.BytesIO(portrait)) if portrait else Image.new("RGB", (400, 600), "grey")
    if not portrait:
        info.add_text(_NO_PORTRAIT, "")
    return as_png(image, info)


def charx_card(document: Json, portrait: bytes | None) -> bytes:
    icon = {"type": "icon", "name": "main", "ext": "png", "uri": f"embeded://{_ICON}"}
    data = {"group_only_greetings": []} | document["data"] | {"assets": [icon] if portrait else []}
    card = document | {"spec": "chara_card_v3", "spec_version": "3.0", "data": data}
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("card.json", json.dumps(card))
        if portrait:
            archive.writestr(_ICON, portrait)
    return saved.getvalue()
