"""Signing in with the API key, and out again."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from tapster.proxy.http import page_paths
from tapster.proxy.http.errors import HttpError
from tapster.webui.posted import Posted, form_route
from tapster.webui.rendering import go_to

_COOKIE_SECONDS = 365 * 24 * 3600


def signing_routes(opens_page: Callable[[bytes], bool], token: str) -> list[BaseRoute]:
    def sign_in(request: Request, form: Posted) -> Response:
        if not opens_page(form.text("key").encode()):
            raise HttpError(403, "That is not the key. The page takes only the first of several.")
        response = Response(status_code=204, headers={"HX-Refresh": "true"})
        name = page_paths.cookie_name(request)
        response.set_cookie(name, token, _COOKIE_SECONDS, httponly=True, samesite="strict")
        return response

    def sign_out(request: Request, _: Posted) -> Response:
        response = go_to("/")
        response.delete_cookie(page_paths.cookie_name(request), httponly=True, samesite="strict")
        return response

    return [form_route(page_paths.LOGIN, sign_in), form_route("/ui/logout", sign_out)]
