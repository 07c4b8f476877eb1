"""Shows the last prompt to whoever sits at this machine. It is never logged or stored."""

import ipaddress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.history import History

LAST_PROMPT_PATH = "/tapster/last-prompt"
# A tunnel or reverse proxy makes every caller look local; a browser speaks for some page.
_RELAYED = ("forwarded", "x-forwarded-for", "origin")


def last_prompt_route(history: History) -> Route:
    async def endpoint(request: Request) -> Response:
        is_local = request.client and ipaddress.ip_address(request.client.host).is_loopback
        if not is_local or any(name in request.headers for name in _RELAYED):
            raise HttpError(403, "The last prompt is shown only on the server's own machine.")
        if history.last_prompt is None:
            raise HttpError(404, "No prompt has come in yet, or the last one is not kept.")
        return JSONResponse({"prompt": history.last_prompt})

    return Route(LAST_PROMPT_PATH, endpoint)
