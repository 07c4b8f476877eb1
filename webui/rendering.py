"""Templates, and the answers that the page's routes give. Render in a thread, never on the loop."""

import re
import zlib
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, Response, StreamingResponse

from tapster.presets.building.macros import expand
from tapster.presets.files.roster import Profile
from tapster.presets.managing.exporting import Export
from tapster.proxy.serving.history import in_time_words
from tapster.webui.chats.asking import joint
from tapster.webui.chats.records import Line

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With no-referrer, a browser would send its own forms with the origin "null".
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# For a picture whose address changes when it does.
LASTING = HEADERS | {"Cache-Control": "private, max-age=31536000"}
_PIECE_BYTES = 2**18


def segment(text: str) -> str:
    return quote(text, safe="")


def _plain(text: str) -> str:
    """Without Markdown's marks, tags, and the brackets and quotes that cards list traits in."""
    text = re.sub(r'"\s*\+\s*"', ", ", re.sub(r"<[^<>]*>|[*_#`]", "", text))
    text = re.sub(r'\("|\s*=\s*', ": ", re.sub(r'"\)', ". ", text))
    return " ".join(re.sub(r'[][{}"]', "", text).split())


def _blurb(person: Profile) -> str:
    text = person.card.personality or person.card.scenario or person.card.description
    return _plain(expand(text[:400], {"char": person.char, "user": "you"}))


def _joints(line: Line) -> str:
    """As classes, the white space around a story's passage. Markdown drops it."""
    text = joint(line) + line.swipe.text
    spaces = {"after": text.removesuffix(text.lstrip()), "before": text[len(text.rstrip()) :]}
    kinds = {side: "break" if "\n" in space else "space" for side, space in spaces.items() if space}
    return " ".join(f"{side}-{kind}" for side, kind in kinds.items())


def _prose(text: str) -> Markup:
    # Imported late, so that a server whose page is never opened does not hold it.
    from tapster.webui.prose import as_html

    return as_html(text)


_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    # Messages are rendered at every visit, but a running reply never twice alike.
    "prose": lru_cache(maxsize=512)(_prose),
    "live_prose": _prose,
    "blurb": _blurb,
    "plain": _plain,
    "joints": _joints,
    "checksum": zlib.crc32,
    "changed_at": lambda path: path.stat().st_mtime_ns,
    "segment": segment,
    "clock": lambda seconds, layout="%d %b %Y, %H:%M": datetime.fromtimestamp(seconds).strftime(
        layout
    ),
    "count": "{:,}".format,
    "size": lambda n: f"{n / 10**9:.1f} GB" if n >= 10**9 else f"{n / 10**6:.0f} MB",
    "duration": in_time_words,
}


def render(name: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def page(name: str, /, status: int = 200, **values: Any) -> Response:
    return HTMLResponse(render(name, **values), status, HEADERS)


def go_to(path: str) -> Response:
    return Response(status_code=204, headers={"HX-Redirect": path})


def download(export: Export) -> Response:
    data, name = export.data, quote(export.file_name, safe="")
    headers = HEADERS | {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    pieces = (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
    return StreamingResponse(pieces, headers=headers, media_type=export.media_type)


def done() -> Response:
    return Response(status_code=204)


def error_page(connection: HTTPConnection, status: int, message: str) -> Response:
    """htmx gets plain words, which the page shows while it keeps what was typed."""
    if "hx-request" in connection.headers or connection.scope["type"] == "websocket":
        remedy = " Reload the page to enter it." if status == 401 else ""
        return PlainTextResponse(message + remedy, status, HEADERS)
    return page("login", status) if status == 401 else page("error", status, message=message)
