"""The API keys. The first is the owner's, and so is the one that Tapster makes for a phone."""

import hashlib
import hmac
import secrets
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from tapster.proxy.config import Config
from tapster.proxy.http import page_paths
from tapster.proxy.http.callers import is_loopback, is_on_this_machine
from tapster.proxy.http.errors import HttpError
from tapster.proxy.remembered import Remembered


@lru_cache(maxsize=64)
def _derived(key: str, purpose: bytes) -> str:
    """Stands for a key on disk or in a browser, without giving it away."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), purpose, 100_000).hex()


def _cookie(key: str, visit: str) -> str:
    signature = hmac.new(_derived(key, b"tapster page").encode(), visit.encode(), "sha256")
    return f"{visit}.{signature.hexdigest()}"


def _are_equal(offered: bytes, own: str) -> bool:
    return secrets.compare_digest(offered, own.encode())


class Keys:
    def __init__(self, config: Config, remembered: Remembered) -> None:
        self._keys, self._remembered = config.keys, remembered
        self.are_required = bool(config.keys)
        self._lets_anyone_in = config.no_api_key and not is_loopback(config.host)
        self._shares = {key: _derived(key, b"tapster") for key in config.keys}

    @property
    def _owners_keys(self) -> list[str]:
        return [*self._keys[:1], *filter(None, [self._remembered.now.phone_key])]

    def are_required_of(self, connection: HTTPConnection) -> bool:
        """Opening Tapster to a phone asks nothing new of the programs on this machine."""
        reached, _ = connection.scope["server"]
        return self.are_required or not (self._lets_anyone_in or is_loopback(reached))

    def owner(self, headers: Headers) -> str | None:
        """The name of the caller's share of the cache, or None if the caller has no key."""
        offered = _offered(headers)
        if any(map(self.owners_key, offered)):
            return next(iter(self._shares.values()), "")
        shares = self._shares.items()
        return next((share for o in offered for key, share in shares if _are_equal(o, key)), None)

    def owners_key(self, offered: bytes) -> str | None:
        return next((key for key in self._owners_keys if _are_equal(offered, key)), None)

    def opens_page(self, connection: HTTPConnection) -> bool:
        return not self.are_required_of(connection) or self._is_signed_in(connection)

    def _is_signed_in(self, connection: HTTPConnection) -> bool:
        if any(map(self.owners_key, _offered(connection.headers))):
            return True
        cookie = connection.cookies.get(page_paths.cookie_name(connection), "")
        visit = cookie.partition(".")[0]
        return (
            page_paths.is_page(connection.scope["path"])
            and visit not in self._remembered.now.signed_out
            and any(_are_equal(cookie.encode(), _cookie(key, visit)) for key in self._owners_keys)
        )

    def is_owner(self, connection: HTTPConnection) -> bool:
        """With no key, the owner is whoever sits at this machine."""
        is_here = not self.are_required and is_on_this_machine(connection)
        return is_here or self._is_signed_in(connection)

    def require_owner(self, connection: HTTPConnection) -> None:
        if not self.is_owner(connection):
            raise HttpError(
                403,
                "Only Tapster's owner may do this. Use the first API key or, if there is none, "
                "the machine that Tapster runs on.",
            )

    def sign_in(self, offered: bytes) -> str | None:
        """Gives a cookie of this browser's own."""
        key = self.owners_key(offered)
        return key and _cookie(key, secrets.token_hex(8))

    def sign_out(self, connection: HTTPConnection) -> None:
        """It waits for the disk."""
        cookie = connection.cookies.get(page_paths.cookie_name(connection), "")
        if cookie and self._is_signed_in(connection):
            with self._remembered.changing() as remembered:
                remembered.signed_out.append(cookie.partition(".")[0])


def _offered(headers: Headers) -> list[bytes]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.encode("latin-1").strip() for key in keys]
