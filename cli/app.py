"""Puts the APIs and the page behind the guards, and answers each error in its route's dialect."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tapster.native.errors import TapsterError
from tapster.proxy.config import Config
from tapster.proxy.dialects.ahead import ahead_routes
from tapster.proxy.dialects.anthropic import MESSAGES
from tapster.proxy.dialects.blocks import BlockApi
from tapster.proxy.dialects.embeddings import embedding_routes
from tapster.proxy.dialects.kobold import KoboldApi
from tapster.proxy.dialects.llamacpp import LlamaCppApi
from tapster.proxy.dialects.model_routes import ModelRoutes
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.openai import OpenAiApi
from tapster.proxy.dialects.responses import RESPONSES
from tapster.proxy.http import access, page_paths
from tapster.proxy.http.canonical_paths import CanonicalPaths
from tapster.proxy.http.errors import HttpError, Problem
from tapster.proxy.http.inspection import last_prompt_route
from tapster.proxy.http.metrics import metrics_route
from tapster.proxy.http.origins import Cors
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.history import log_failure
from tapster.proxy.serving.service import Service
from tapster.webui import rendering
from tapster.webui.controls import Controls
from tapster.webui.site import Site

_ASKED_BY_BROWSERS = ("/favicon.ico", "/apple-touch-icon.png", "/apple-touch-icon-precomposed.png")
_REMEDIES = {
    404: "Tapster has no such route. Check the API type and the address against those on Status.",
    405: "This route does not take that method. Check the API type in your frontend.",
}
_LACKING = {
    "making images": ("/v1/images/generations", "/sdapi/v1/txt2img", "/sdapi/v1/img2img"),
    "audio": ("/v1/audio/transcriptions", "/v1/audio/speech", "/api/extra/transcribe"),
    "infill": ("/infill",),
}


def _lacking(feature: str, path: str) -> Route:
    async def refuse(_: Request) -> Response:
        raise HttpError(501, f"Tapster does not support {feature}.")

    return Route(path, refuse, methods=["GET", "POST"])


def _is_worth_logging(connection: HTTPConnection, status: int) -> bool:
    """Not a frontend's polling while a model loads, nor what the page has told its user."""
    path = connection.scope["path"]
    if page_paths.is_page(path):
        return status in (403, 500)
    return not (
        path in _ASKED_BY_BROWSERS or (status == 503 and connection.scope.get("method") == "GET")
    )


def _explained(error: HTTPException) -> HttpError:
    return HttpError(error.status_code, _REMEDIES.get(error.status_code, error.detail))


def build_app(
    config: Config, service: Service, embedders: Embedders, site: Site, controls: Controls
) -> Starlette:
    keys = controls.keys
    requests = OpenRequests(service, keys)
    kobold = KoboldApi(service, embedders, requests, keys)
    openai = OpenAiApi(service, requests)
    apis: tuple[KoboldApi | LlamaCppApi | OpenAiApi | BlockApi, ...] = (
        kobold,
        LlamaCppApi(service, requests),
        openai,
        *(BlockApi(api, service, requests) for api in (MESSAGES, RESPONSES)),
    )
    routes = [route for api in apis for route in api.routes]
    routes += [*embedding_routes(embedders), *ahead_routes(service, requests)]
    routes += ModelRoutes(controls.models, keys, openai.offered).routes
    routes += [_lacking(feature, path) for feature, paths in _LACKING.items() for path in paths]
    routes += [last_prompt_route(service.history), metrics_route(service)]
    dialects = {route.path: api.dialect for api in apis for route in api.routes}

    def refuse(connection: HTTPConnection, error: Exception) -> Response:
        path, headers = connection.scope["path"], {}
        if isinstance(error, HTTPException):
            headers, error = dict(error.headers or {}), _explained(error)
        problem = Problem.of(error)
        if isinstance(error, TapsterError) and _is_worth_logging(connection, problem.status):
            log_failure(f"A request to {path[:100]} was refused ({problem.status}).", error)
        if page_paths.is_page(path):
            return rendering.error_page(connection, problem.status, problem.message)
        if problem.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        dialect = dialects.get(path, (kobold if path.startswith("/api/") else openai).dialect)
        return JSONResponse(dialect.error_body(problem), problem.status, headers)

    async def handle(request: Request, error: Exception) -> Response:
        return refuse(request, error)

    return Starlette(
        routes=[*routes, *site.routes()],
        middleware=[
            Middleware(CanonicalPaths, {route.path for route in routes}),
            Middleware(access.Guard, access.browser_check(config, controls.origins), refuse),
            # Between the guards, since a browser's preflight carries no key.
            Middleware(Cors, controls.origins),
            Middleware(access.Guard, access.key_check(keys), refuse),
        ],
        exception_handlers=dict.fromkeys(
            (TapsterError, HTTPException, ClientDisconnect, Exception), handle
        ),
    )
