"""A picture that a caller sent, and the mark that stands for it in a prompt's text."""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PICTURE_BYTES = 40 * 2**20
MOST_PIXELS = 50_000_000
# A JPEG is decoded at a half or a quarter of its size, until it has no more than a model can use.
MOST_JPEG_PIXELS, _USEFUL_PIXELS = 110_000_000, 8_400_000
MOST_SIDE = 16384
MOST_PICTURES = 64
# The size tells how many tokens the picture takes. With no letters, it fires no lore.
MARK = re.compile(r"\[#([1-9][0-9]{0,4})x([1-9][0-9]{0,4})-[0-9]{39}#\]")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_ORIENTATION_TAG = 0x0112
_SIDEWAYS = (5, 6, 7, 8)
_TOO_LARGE = (
    f"the limits are {MOST_PIXELS // 10**6} megapixels, or {MOST_JPEG_PIXELS // 10**6} for a JPEG, "
    f"and {MOST_SIDE} pixels a side"
)


@dataclass(frozen=True)
class Picture:
    """Made by `read_picture`. The size is that of its upright `pixels`."""

    data: bytes = field(repr=False)
    media_type: str
    width: int
    height: int
    mark: str

    def pixels(self) -> "Image":
        """Upright, in RGB, and white where it is transparent. Raises ValueError if damaged."""
        from PIL import Image, ImageOps

        with _opened(self.data) as image:
            _reduce(image)
            upright = ImageOps.exif_transpose(image) if _may_be_turned(image, self.data) else image
            if upright.mode == "I;16":
                upright = upright.point(lambda value: value / 256)
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


def is_within_limits(width: int, height: int) -> bool:
    return width * height <= MOST_PIXELS and max(width, height) <= MOST_SIDE


def read_picture(data: bytes) -> Picture:
    """Reads only the header, as a rule. Raises ValueError."""
    if len(data) > MOST_PICTURE_BYTES:
        raise ValueError(f"a picture is over the limit of {MOST_PICTURE_BYTES >> 20} MiB")
    with _opened(data) as image:
        pixels, side = image.width * image.height, max(image.size)
        most = MOST_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MOST_PIXELS
        is_too_large, given = pixels > most or side > MOST_SIDE, image.size
        _reduce(image)
        width, height = image.size
        may_be_turned = not is_too_large and _may_be_turned(image, data)
        if may_be_turned and image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS:
            width, height = height, width
        # A phone's JPEG with a second frame counts as a format of its own.
        kind = str(image.format).lower().replace("mpo", "jpeg")
    if is_too_large:
        raise ValueError(f"a picture has {given[0]} by {given[1]} pixels, and {_TOO_LARGE}")
    digest = int.from_bytes(hashlib.sha256(data).digest()[:16])
    return Picture(data, f"image/{kind}", width, height, f"[#{width}x{height}-{digest:039}#]")


def _reduce(image: "Image") -> None:
    """It has an effect only on a JPEG."""
    part = next((n for n in (1, 2) if image.width * image.height <= n * n * _USEFUL_PIXELS), 4)
    image.draft(None, (max(1, image.width // part), max(1, image.height // part)))


def _may_be_turned(image: "Image", data: bytes) -> bool:
    # Pillow would decode a whole PNG to find out.
    return image.format != "PNG" or b"eXIf" in data


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    # Imported late, as most servers never see a picture.
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise ValueError("a picture must be a PNG, JPEG, WebP, GIF or BMP file") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"a picture is too large: {_TOO_LARGE}") from error
    except (OSError, SyntaxError, EOFError, ValueError) as error:
        raise ValueError(f"a picture is damaged ({error})") from error
