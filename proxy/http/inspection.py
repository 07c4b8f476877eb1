"""Shows the last prompt to whoever sits at this machine. It is never logged or stored."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.proxy.http.callers import is_on_this_machine
from tapster.proxy.http.errors import HttpError
from tapster.proxy.serving.history import History

LAST_PROMPT_PATH = "/tapster/last-prompt"


def last_prompt_route(history: History) -> Route:
    async def endpoint(request: Request) -> Response:
        # A browser speaks for some page.
        if not is_on_this_machine(request) or "origin" in request.headers:
            raise HttpError(403, "The last prompt is shown only on the server's own machine.")
        if history.last_prompt is None:
            raise HttpError(404, "No prompt has come in yet, or the last one is not kept.")
        return JSONResponse({"prompt": history.last_prompt})

    return Route(LAST_PROMPT_PATH, endpoint)
