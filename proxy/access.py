"""Who may call: the Host, Origin and key rules."""

import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tapster.proxy.config import Config

Rule = Callable[[str, Headers], HTTPException | None]
_OPEN_PATH = "/health"


class Guard:
    def __init__(
        self, app: ASGIApp, rule: Rule, refuse: Callable[[str, Exception], Response]
    ) -> None:
        self._app, self._rule, self._refuse = app, rule, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._rule(scope["path"], Headers(scope=scope))
        await (self._refuse(scope["path"], error) if error else self._app)(scope, receive, send)


def browser_rule(config: Config) -> Rule:
    """Keeps out web pages, which reach a local server directly or by rebinding their own name."""
    machine = socket.gethostname().lower()
    own = {"localhost", machine, f"{machine}.local", config.host.lower()}
    names = own | set(map(_host_name, config.allowed_hosts))

    def rule(_: str, headers: Headers) -> HTTPException | None:
        host = headers.get("host", "localhost").lower()
        name = _host_name(host)
        if not ("*" in names or name in names or _is_address(name)):
            return HTTPException(403, f"The host {name!r} is unknown. Add it to allowed_hosts.")
        origin = headers.get("origin", f"http://{host}").lower()
        allowed = (f"http://{host}", f"https://{host}", *config.allowed_origins)
        if origin not in allowed and "*" not in config.allowed_origins:
            return HTTPException(
                403, f"The origin {origin!r} is foreign. Add it to allowed_origins."
            )
        return None

    return rule


def _host_name(host: str) -> str:
    host = host.rpartition("://")[2]
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def key_rule(config: Config) -> Rule:
    def rule(path: str, headers: Headers) -> HTTPException | None:
        if config.api_key is None or path == _OPEN_PATH:
            return None
        expected = config.api_key.encode()
        if any(secrets.compare_digest(key, expected) for key in _offered_keys(headers)):
            return None
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return rule


def _offered_keys(headers: Headers) -> list[bytes]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.encode("latin-1").strip() for key in keys]


def cache_owner(config: Config) -> str:
    """Names a key's share of the cache without giving the key away."""
    if config.api_key is None:
        return ""
    return hashlib.pbkdf2_hmac("sha256", config.api_key.encode(), b"tapster", 100_000).hex()
