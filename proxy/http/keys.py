"""The API keys. The first is the owner's: it alone opens the chat page."""

import hashlib
import secrets

from starlette.datastructures import Headers

from tapster.proxy.config import Config


def _derived(key: str, purpose: bytes) -> str:
    """Stands for a key on disk or in a browser, without giving it away."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), purpose, 100_000).hex()


class Keys:
    def __init__(self, config: Config) -> None:
        keys = config.keys
        self.are_required = bool(keys)
        self._owners = {key.encode(): _derived(key, b"tapster") for key in keys}
        self._first = keys[0].encode() if keys else b""
        self.page_token = _derived(keys[0], b"tapster page") if keys else ""

    def owner(self, headers: Headers) -> str | None:
        """The name of the caller's share of the cache, or None if the caller has no key."""
        found = (
            owner
            for offered in _offered(headers)
            for key, owner in self._owners.items()
            if secrets.compare_digest(offered, key)
        )
        return next(found, None)

    def is_first(self, headers: Headers) -> bool:
        return not self.are_required or any(map(self.opens_page, _offered(headers)))

    def opens_page(self, key: bytes) -> bool:
        return secrets.compare_digest(key, self._first)


def _offered(headers: Headers) -> list[bytes]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.encode("latin-1").strip() for key in keys]
