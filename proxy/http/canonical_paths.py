"""Forgives the ways in which people paste an address: with or without /v1, /api or a last slash."""

from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send


def canonical_path(path: str, known: Collection[str]) -> str:
    tidy = "/" + "/".join(filter(None, path.split("/")))
    tidy = tidy.replace("/api/latest/", "/api/v1/")
    stems = (tidy, tidy.removeprefix("/v1"), tidy.removeprefix("/api"))
    guesses = (prefix + stem for prefix in ("", "/v1", "/api") for stem in stems)
    return next((guess for guess in guesses if guess in known), path)


class CanonicalPaths:
    def __init__(self, app: ASGIApp, known: Collection[str]) -> None:
        self._app, self._known = app, known

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = canonical_path(scope["path"], self._known)
        await self._app({**scope, "path": path}, receive, send)
