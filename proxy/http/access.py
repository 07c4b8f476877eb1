"""Who may call: the Host, Origin and key rules."""

import ipaddress
import socket
from collections.abc import Callable

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tapster.proxy.config import Config
from tapster.proxy.http import page_paths
from tapster.proxy.http.callers import host_name
from tapster.proxy.http.errors import HttpError
from tapster.proxy.http.inspection import LAST_PROMPT_PATH
from tapster.proxy.http.keys import Keys
from tapster.proxy.http.origins import Origins

AccessCheck = Callable[[HTTPConnection], HttpError | None]
_OPEN_PATH = "/health"


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        check: AccessCheck,
        refuse: Callable[[HTTPConnection, Exception], Response],
    ) -> None:
        self._app, self._check, self._refuse = app, check, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        error = self._check(connection)
        await (self._refuse(connection, error) if error else self._app)(scope, receive, send)


def browser_check(config: Config, origins: Origins) -> AccessCheck:
    """Keeps out web pages, which reach a local server directly or by rebinding their own name."""
    machine = socket.gethostname().lower()
    own = {"localhost", machine, f"{machine}.local", config.host.lower()}
    names = own | set(map(host_name, config.allowed_hosts))

    def check(connection: HTTPConnection) -> HttpError | None:
        host = connection.headers.get("host", "localhost").lower()
        name = host_name(host)
        if not ("*" in names or name in names or _is_address(name)):
            return HttpError(403, f"The host {name!r} is unknown. Add it to allowed_hosts.")
        origin = connection.headers.get("origin", f"http://{host}").lower()
        if origin in (f"http://{host}", f"https://{host}"):
            return None
        if page_paths.is_page(connection.scope["path"]):
            return HttpError(
                403,
                f"The origin {origin!r} is foreign, and allowed_origins opens only the APIs. A "
                "reverse proxy must pass the Host header on.",
            )
        if not origins.allows(origin):
            origins.note_refusal(origin)
            return HttpError(
                403,
                f"The origin {origin!r} is foreign. If that page is your frontend, allow it on "
                "Tapster's Status page, or add it to allowed_origins.",
            )
        return None

    return check


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def key_check(keys: Keys) -> AccessCheck:
    def check(connection: HTTPConnection) -> HttpError | None:
        path, headers = connection.scope["path"], connection.headers
        if path == _OPEN_PATH or page_paths.needs_no_key(path) or keys.opens_page(connection):
            return None
        if page_paths.is_page(path):
            return HttpError(401, "This page needs the API key.")
        if keys.owner(headers) is None:
            return HttpError(
                401,
                "The API key is missing or wrong. Enter it in your frontend, which must send it "
                "as 'Authorization: Bearer KEY'.",
            )
        return (
            HttpError(403, "Only the first API key may see prompts.")
            if path == LAST_PROMPT_PATH
            else None
        )

    return check
