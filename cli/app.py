"""Puts the APIs and the page behind the guards, and answers each error in its route's dialect."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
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
from tapster.proxy.dialects.open_requests import OpenRequests
from tapster.proxy.dialects.openai import OpenAiApi
from tapster.proxy.dialects.responses import RESPONSES
from tapster.proxy.http import access, page_paths
from tapster.proxy.http.canonical_paths import CanonicalPaths
from tapster.proxy.http.errors import HttpError, Problem
from tapster.proxy.http.inspection import last_prompt_route
from tapster.proxy.http.keys import Keys
from tapster.proxy.http.metrics import metrics_route
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.service import Service
from tapster.webui import rendering
from tapster.webui.site import Site

_LACKING = {
    "making images": ("/v1/images/generations", "/sdapi/v1/txt2img", "/sdapi/v1/img2img"),
    "audio": ("/v1/audio/transcriptions", "/v1/audio/speech", "/api/extra/transcribe"),
    "infill": ("/infill",),
}


def _lacking(feature: str, path: str) -> Route:
    async def refuse(_: Request) -> Response:
        raise HttpError(501, f"Tapster does not support {feature}.")

    return Route(path, refuse, methods=["GET", "POST"])


def build_app(service: Service, embedders: Embedders, site: Site, config: Config) -> Starlette:
    keys = Keys(config)
    requests = OpenRequests(service, keys)
    kobold = KoboldApi(service, embedders, requests, protected=keys.are_required)
    openai = OpenAiApi(service, requests)
    apis: tuple[KoboldApi | LlamaCppApi | OpenAiApi | BlockApi, ...] = (
        kobold,
        LlamaCppApi(service, requests),
        openai,
        *(BlockApi(api, service, requests) for api in (MESSAGES, RESPONSES)),
    )
    routes = [route for api in apis for route in api.routes]
    routes += [*embedding_routes(embedders), *ahead_routes(service, requests)]
    routes += [_lacking(feature, path) for feature, paths in _LACKING.items() for path in paths]
    routes += [last_prompt_route(service.history), metrics_route(service)]
    dialects = {route.path: api.dialect for api in apis for route in api.routes}

    def refuse(connection: HTTPConnection, error: Exception) -> Response:
        path, headers = connection.scope["path"], {}
        if isinstance(error, HTTPException):
            headers, error = dict(error.headers or {}), HttpError(error.status_code, error.detail)
        problem = Problem.of(error)
        if page_paths.is_page(path):
            return rendering.error_page(connection, problem.status, problem.message)
        if problem.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        dialect = dialects.get(path, (kobold if path.startswith("/api/") else openai).dialect)
        return JSONResponse(dialect.error_body(problem), problem.status, headers)

    async def handle(request: Request, error: Exception) -> Response:
        return refuse(request, error)

    cors = Middleware(
        CORSMiddleware,
        allow_origins=config.allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
    )
    return Starlette(
        routes=[*routes, *site.routes(keys.opens_page, keys.page_token)],
        middleware=[
            Middleware(CanonicalPaths, {route.path for route in routes}),
            Middleware(access.Guard, access.browser_check(config), refuse),
            # Between the guards, since a browser's preflight carries no key.
            *([cors] if config.allowed_origins else []),
            Middleware(access.Guard, access.key_check(keys), refuse),
        ],
        exception_handlers=dict.fromkeys(
            (TapsterError, HTTPException, ClientDisconnect, Exception), handle
        ),
    )
