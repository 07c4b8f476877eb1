"""Reads the pictures of one request, in each API's form. Each form raises ValueError."""

import base64
import binascii
import re
from typing import Any

from tapster.native.pictures import MOST_PICTURES, Picture, read_picture
from tapster.presets.settings.forms import Json, listed, table, text

# What stands for a picture in one of llama-server's prompts.
MEDIA_MARKER = "<__media__>"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,20}:")
_INLINE_ONLY = "a picture must be sent inline, in base64: Tapster fetches no address and no file"


class Pictures:
    """Each method takes a picture in, and gives the text that stands for it."""

    def __init__(self) -> None:
        self._by_mark: dict[str, Picture] = {}
        self._count = 0

    @property
    def all(self) -> tuple[Picture, ...]:
        return tuple(self._by_mark.values())

    def inline(self, value: Any) -> str:
        """Base64, bare or in a data URL."""
        self._count += 1
        if self._count > MOST_PICTURES:
            raise ValueError(f"a request may hold at most {MOST_PICTURES} pictures")
        given = text(value).strip()
        head = _DATA_URL.match(given)
        if not head and _ADDRESS.match(given):
            raise ValueError(_INLINE_ONLY)
        encoded = "".join(given[head.end() if head else 0 :].split()).rstrip("=")
        try:
            data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
        except (binascii.Error, ValueError) as error:
            raise ValueError("a picture is not valid base64") from error
        picture = read_picture(data)
        return self._by_mark.setdefault(picture.mark, picture).mark

    def listed(self, value: Any) -> str:
        """Kobold's and Ollama's `images`."""
        return "".join(self.inline(item) for item in listed(value) if item)

    def part(self, part: Json) -> str | None:
        """None for a part of a message that is no picture."""
        match part.get("type"):
            # OpenAI's chats, and its Responses.
            case "image_url" | "input_image":
                given = part.get("image_url")
                if not (url := given.get("url") if isinstance(given, dict) else given):
                    raise ValueError(_INLINE_ONLY)
                return self.inline(url)
            # Anthropic's.
            case "image":
                if table(part.get("source")).get("type") != "base64":
                    raise ValueError(_INLINE_ONLY)
                return self.inline(part["source"].get("data"))
        return None

    def placed(self, value: Any) -> Any:
        """A prompt, or a list of them, with llama-server's objects made into text."""
        if isinstance(value, list):
            return [self.placed(item) if isinstance(item, dict) else item for item in value]
        if not (isinstance(value, dict) and value.get("multimodal_data")):
            return value
        first, *rest = text(value.get("prompt_string")).split(MEDIA_MARKER)
        if len(rest) != len(listed(value["multimodal_data"])):
            raise ValueError(f"must hold {MEDIA_MARKER} once for each item of multimodal_data")
        pairs = zip(value["multimodal_data"], rest, strict=True)
        return first + "".join(self.inline(data) + after for data, after in pairs)
