"""Gets the JSON, and a portrait if there is one, out of a JSON, PNG or CHARX file."""

import base64
import io
import json
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image, ImageOps, PngImagePlugin

from tapster.presets.files.lenient import folded
from tapster.presets.settings.forms import Json

MOST_FILE_BYTES = 256 * 2**20
MOST_INFLATED_BYTES = 32 * 2**20
PngImagePlugin.MAX_TEXT_CHUNK = MOST_INFLATED_BYTES
PngImagePlugin.MAX_TEXT_MEMORY = 3 * MOST_INFLATED_BYTES

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LARGEST_PORTRAIT = (800, 1200)
_ICON = "assets/icon/images/main.png"
_IMAGE_ERRORS = (OSError, SyntaxError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Unpacked:
    container: str
    document: Json
    portrait: bytes | None = None


def unpack(raw: bytes) -> Unpacked:
    """Raises ValueError with the cause."""
    # A CHARX may sit behind a picture, so the zip is looked for first.
    if zipfile.is_zipfile(io.BytesIO(raw)):
        return _from_charx(raw)
    if raw.startswith(_PNG_SIGNATURE):
        return _from_png(raw)
    return Unpacked("JSON", _document(raw))


def _document(raw: bytes) -> Json:
    if len(raw) > MOST_INFLATED_BYTES:
        raise ValueError(f"its JSON is over the limit of {MOST_INFLATED_BYTES >> 20} MiB")
    try:
        document = json.loads(raw)
    except ValueError as error:
        raise ValueError(f"it is not JSON, a PNG card or a CHARX file ({error})") from error
    if not isinstance(document, dict):
        raise ValueError("its JSON is not an object")
    return document


def _from_png(raw: bytes) -> Unpacked:
    try:
        with PngImagePlugin.PngImageFile(io.BytesIO(raw)) as image:
            if image.width * image.height > (Image.MAX_IMAGE_PIXELS or 0):
                raise ValueError(f"its picture, {image.width} by {image.height}, is too large")
            chunks = {name.lower(): text for name, text in image.text.items()}
            portrait = _as_png(image)
    except _IMAGE_ERRORS as error:
        raise ValueError(f"the PNG is damaged ({error})") from error
    except ValueError as error:
        limit = f"{MOST_INFLATED_BYTES >> 20} MiB"
        raise ValueError(
            f"the PNG is past a limit, which for a card is {limit}: {error}"
        ) from error
    encoded = chunks.get("ccv3") or chunks.get("chara") or chunks.get("naidata")
    if not encoded:
        raise ValueError(
            "the PNG holds no card. Some sites and apps strip it: get the original file"
        )
    # Some editors leave the padding off.
    return Unpacked("PNG", _document(base64.b64decode(encoded + "==")), portrait)


def _as_png(image: Image.Image, info: PngImagePlugin.PngInfo | None = None) -> bytes:
    saved = io.BytesIO()
    image.convert("RGBA" if image.has_transparency_data else "RGB").save(saved, "PNG", pnginfo=info)
    return saved.getvalue()


def _from_charx(raw: bytes) -> Unpacked:
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            document = _document(_member(archive, "card.json"))
            return Unpacked("CHARX", document, _icon(archive, document))
    except KeyError as error:
        raise ValueError("the zip holds no card.json") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"the zip is damaged ({error})") from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(MOST_INFLATED_BYTES + 1)


def _icon(archive: zipfile.ZipFile, document: Json) -> bytes | None:
    assets = folded(document.get("data")).get("assets")
    icons = [
        a
        for a in map(folded, assets if isinstance(assets, list) else ())
        if a.get("type") == "icon"
    ]
    for icon in sorted(icons, key=lambda icon: icon.get("name") != "main")[:1]:
        # The card is worth having without its picture; the import's report says which it got.
        with suppress(KeyError, ValueError):
            return as_portrait(_member(archive, str(icon.get("uri")).partition("://")[2]))
    return None


def _shrunk(raw: bytes, size: tuple[int, int]) -> Image.Image:
    try:
        with Image.open(io.BytesIO(raw), formats=["PNG", "JPEG", "WEBP", "GIF"]) as image:
            # A JPEG is then decoded at a fraction of its size.
            image.draft("RGB", (max(size), max(size)))
            upright = ImageOps.exif_transpose(image)
            upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
            upright.thumbnail(size)
            return upright
    except _IMAGE_ERRORS as error:
        raise ValueError("the portrait is no usable PNG, JPEG, WebP or GIF picture") from error


def as_portrait(raw: bytes) -> bytes:
    return _as_png(_shrunk(raw, _LARGEST_PORTRAIT))


def as_tile(raw: bytes, width: int) -> bytes:
    saved = io.BytesIO()
    _shrunk(raw, (width, 2 * width)).save(saved, "WEBP")
    return saved.getvalue()


def png_card(document: Json, portrait: bytes | None) -> bytes:
    info = PngImagePlugin.PngInfo()
    encoded = base64.b64encode(json.dumps(document).encode()).decode()
    for name in ("chara", "ccv3") if document.get("spec") == "chara_card_v3" else ("chara",):
        info.add_text(name, encoded)
    image = Image.open(io.BytesIO(portrait)) if portrait else Image.new("RGB", (400, 600), "grey")
    return _as_png(image, info)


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


def is_same_picture(one: bytes, other: bytes) -> bool:
    """However each was saved."""
    with suppress(ValueError):
        return as_tile(one, 64) == as_tile(other, 64)
    return False
