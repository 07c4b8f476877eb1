"""Portraits, made of whatever picture the user brings."""

import io
from contextlib import suppress

from PIL import Image, ImageOps, PngImagePlugin

IMAGE_ERRORS = (OSError, SyntaxError, Image.DecompressionBombError)
_LARGEST_PORTRAIT = (800, 1200)


def as_png(image: Image.Image, info: PngImagePlugin.PngInfo | None = None) -> bytes:
    saved = io.BytesIO()
    image.convert("RGBA" if image.has_transparency_data else "RGB").save(saved, "PNG", pnginfo=info)
    return saved.getvalue()


def _shrunk(raw: bytes, size: tuple[int, int]) -> Image.Image:
    try:
        with Image.open(io.BytesIO(raw), formats=["PNG", "JPEG", "WEBP", "GIF", "AVIF"]) as image:
            # A JPEG is then decoded at a fraction of its size.
            image.draft("RGB", (max(size), max(size)))
            upright = ImageOps.exif_transpose(image)
            upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
            upright.thumbnail(size)
            return upright
    except IMAGE_ERRORS as error:
        raise ValueError(
            "the portrait is no usable PNG, JPEG, WebP, AVIF or GIF picture"
        ) from error


def as_portrait(raw: bytes) -> bytes:
    return as_png(_shrunk(raw, _LARGEST_PORTRAIT))


def as_tile(raw: bytes, width: int) -> bytes:
    saved = io.BytesIO()
    _shrunk(raw, (width, 2 * width)).save(saved, "WEBP")
    return saved.getvalue()


def is_same_picture(one: bytes, other: bytes) -> bool:
    """However each was saved."""
    with suppress(ValueError):
        return as_tile(one, 64) == as_tile(other, 64)
    return False
