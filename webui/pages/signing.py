"""Signing in with the API key, and out again."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from tapster.proxy.http import page_paths
from tapster.proxy.http.errors import HttpError
from tapster.webui.pages.base import Pages
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to

_COOKIE_SECONDS = 365 * 24 * 3600


class SigningPages(Pages):
    def routes(self) -> list[BaseRoute]:
        return [
            form_route(page_paths.LOGIN, self._sign_in),
            form_route("/ui/logout", self._sign_out),
        ]

    def _sign_in(self, request: Request, form: Posted) -> Response:
        if not (cookie := self.controls.keys.sign_in(form.text("key").encode())):
            raise HttpError(403, "That is not the key. The page takes only the first of several.")
        response = Response(status_code=204, headers={"HX-Refresh": "true"})
        response.set_cookie(
            page_paths.cookie_name(request),
            cookie,
            _COOKIE_SECONDS,
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="strict",
        )
        return response

    async def _sign_out(self, request: Request, _: Posted) -> Response:
        await run_in_threadpool(self.controls.keys.sign_out, request)
        # Each open page then finds out whether it may still listen.
        self.rooms.announce_all()
        response = go_to("/")
        response.delete_cookie(page_paths.cookie_name(request), httponly=True, samesite="strict")
        return response
