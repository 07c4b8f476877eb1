"""Which addresses are the page's, for the access rules."""

import re

from starlette.requests import HTTPConnection

LOGIN = "/ui/login"


def is_page(path: str) -> bool:
    return path == "/" or path.startswith("/ui/")


def needs_no_key(path: str) -> bool:
    """The form that asks for the key, and its style sheet."""
    return path == LOGIN or path.startswith("/ui/static/")


def cookie_name(connection: HTTPConnection) -> str:
    # Cookies ignore ports, and two Tapsters may have different keys.
    port = re.search(r"\d*\Z", connection.headers.get("host", "")[-5:])
    return f"tapster{port[0] if port else ''}"
