"""Photos as phones save them."""

import io

from PIL import Image

from tapster.webui.chats.pictures import as_jpeg


def saved(size, form, **options):
    Image.new("L", size, 90).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def test_a_photo_of_64_megapixels_is_taken():
    assert Image.open(io.BytesIO(as_jpeg(saved((9248, 6936), "JPEG")))).size == (1536, 1152)


def test_a_turned_png_is_stored_upright():
    (exif := Image.Exif())[0x0112] = 6

    assert Image.open(io.BytesIO(as_jpeg(saved((40, 20), "PNG", exif=exif)))).size == (20, 40)


def test_a_small_jpeg_loses_its_comment_and_then_stays_as_it_is():
    stored = as_jpeg(saved((40, 20), "JPEG", comment=b"at home"))

    assert b"at home" not in stored and as_jpeg(stored) == stored
