"""The HTTP connection to one server, with its failures as Tapster's errors."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2

from tapster.native.errors import BackendError, RequestError, TapsterError, Unavailable
from tapster.presets.settings.forms import Json

_CONNECT_SECONDS = 5
# For questions that a working server answers at once.
_BRIEF_SECONDS = 15
_LONGEST_REASON = 400
_HORDE_ANONYMOUS_KEY = "0000000000"


def reason_in(body: Any) -> str:
    """The message in any server's shape of error."""
    while isinstance(body, dict) and (
        key := next((k for k in ("error", "detail", "message", "msg") if body.get(k)), None)
    ):
        body = body[key]
    return (body if isinstance(body, str) else json.dumps(body))[:_LONGEST_REASON]


class Connection:
    def __init__(self, url: str, key: str | None, stall_seconds: float) -> None:
        # People paste the address that their frontend took.
        self.url = re.sub(r"/(v1|api|api/v2)\Z", "", url.rstrip("/"))
        self._key, self._stall_seconds = key, stall_seconds
        self._client = httpx2.AsyncClient(
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            # Servers close an idle connection after five seconds, and a request would race that.
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=8, keepalive_expiry=2
            ),
            trust_env=urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"),
        )

    def speak_to_horde(self) -> None:
        self._client.headers = httpx2.Headers(
            {"apikey": self._key or _HORDE_ANONYMOUS_KEY, "Client-Agent": "Tapster:1:unknown"}
        )

    @asynccontextmanager
    async def open(
        self, method: str, path: str, body: Json | None = None, *, briefly: bool = False
    ) -> AsyncIterator[httpx2.Response]:
        seconds = min(self._stall_seconds, _BRIEF_SECONDS) if briefly else self._stall_seconds
        timeout = httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
        try:
            async with self._client.stream(
                method, self.url + path, json=body, timeout=timeout
            ) as response:
                if not response.is_success:
                    raise self._refusal(
                        response.status_code, (await response.aread()).decode(errors="replace")
                    )
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise Unavailable(
                f"The backend at {self.url} cannot be reached ({error}). "
                "Start it, or check its address."
            ) from error
        except httpx2.TimeoutException as error:
            raise BackendError(
                f"The backend at {self.url} was silent for {seconds:g} s. "
                "If it is only slow, raise backend_timeout."
            ) from error
        except httpx2.HTTPError as error:
            raise BackendError(
                f"The backend at {self.url} broke off: {error or type(error).__name__}"
            ) from error

    def _refusal(self, status: int, text: str) -> Exception:
        reason = text[:_LONGEST_REASON]
        with suppress(ValueError, RecursionError):
            reason = reason_in(json.loads(text))
        said = f"The backend at {self.url} answered {status}: {reason}"
        if status in (401, 403):
            return WrongKey(f"The backend at {self.url} answered {status}. Check backend_key.")
        error: TapsterError = Unavailable(said) if status in (429, 503) else BackendError(said)
        if status in (400, 413, 422):
            error = RequestError(said)
        error.quotes_backend = True
        return error

    async def ask(
        self, method: str, path: str, body: Json | None = None, *, briefly: bool = True
    ) -> Any:
        async with self.open(method, path, body, briefly=briefly) as response:
            try:
                return json.loads(await response.aread())
            except (ValueError, RecursionError) as error:
                raise BackendError(
                    f"The backend at {self.url} answered {path} with no JSON."
                ) from error

    async def close(self) -> None:
        await self._client.aclose()


class WrongKey(BackendError):
    pass
