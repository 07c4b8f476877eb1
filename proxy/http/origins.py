"""The web pages that may call Tapster from a browser, and those that have tried."""

import re

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tapster.proxy.config import Config
from tapster.proxy.http.errors import HttpError
from tapster.proxy.remembered import Remembered

_KEPT = 5
_ORIGIN = re.compile(r"null|[a-z][a-z0-9+.-]{0,31}://[a-z0-9._:\[\]-]{1,255}")


class Origins:
    def __init__(self, config: Config, remembered: Remembered) -> None:
        self._configured, self._remembered = config.allowed_origins, remembered
        self._refused: list[str] = []

    @property
    def allowed_on_page(self) -> list[str]:
        return self._remembered.now.allowed_origins

    @property
    def refused(self) -> list[str]:
        return [origin for origin in self._refused if not self.allows(origin)]

    def allows(self, origin: str) -> bool:
        return bool({origin.lower(), "*"} & {*self._configured, *self.allowed_on_page})

    def note_refusal(self, origin: str) -> None:
        if _ORIGIN.fullmatch(origin):
            self._refused = [*dict.fromkeys([origin, *self._refused])][:_KEPT]

    def allow(self, origin: str) -> None:
        """It waits for the disk, as `forbid` does."""
        if origin not in self._refused:
            raise HttpError(400, "That page has not called Tapster lately. Try it again first.")
        with self._remembered.changing() as remembered:
            remembered.allowed_origins = sorted({*remembered.allowed_origins, origin})

    def forbid(self, origin: str) -> None:
        with self._remembered.changing() as remembered:
            remembered.allowed_origins = sorted({*remembered.allowed_origins} - {origin})


class Cors(CORSMiddleware):
    def __init__(self, app: ASGIApp, origins: Origins) -> None:
        super().__init__(
            app, allow_methods=["GET", "POST"], allow_headers=["*"], allow_private_network=True
        )
        self._origins = origins

    def is_allowed_origin(self, origin: str) -> bool:
        return self._origins.allows(origin)
