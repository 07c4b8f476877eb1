"""SmolVLM with its real weights, and pictures that it can tell apart."""

import shutil
from pathlib import Path
from typing import Any

import gguf
from PIL import Image, ImageDraw

from tapster.proxy.models.files.conversions import projector_of
from tapster.proxy.models.files.locate import locate_model
from tests.support.models import MODELS_DIR
from tests.support.tiny_projector import image_part, saved
from tests.support.work_folder import made_once

REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHAPES = [("red", "circle"), ("blue", "square"), ("green", "triangle")]
_TILE = 512


def smolvlm() -> Path:
    return locate_model(REPO, MODELS_DIR).path


def quick_projector() -> Path:
    """The same weights, but it scales a picture to one tile and not to sixteen."""

    def write(path: Path) -> None:
        shutil.copy(projector_of(smolvlm()), path)
        side = gguf.GGUFReader(path, "r+").fields["clip.vision.preproc_image_size"]
        side.parts[side.data[0]][0] = _TILE

    return made_once("smolvlm-one-tile-mmproj.gguf", write)


def drawing(colour: str, shape: str) -> bytes:
    image = Image.new("RGB", (_TILE, _TILE), "white")
    pen, box = ImageDraw.Draw(image), (96, 96, 416, 416)
    if shape == "triangle":
        pen.polygon([(256, 80), (432, 416), (80, 416)], colour)
    else:
        {"circle": pen.ellipse, "square": pen.rectangle}[shape](box, colour)
    return saved(image)


def showing(colour: str, shape: str, text: str) -> dict[str, Any]:
    parts = [image_part(drawing(colour, shape)), {"type": "text", "text": text}]
    return {"role": "user", "content": parts}
