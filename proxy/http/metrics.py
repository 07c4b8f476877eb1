"""The route that Prometheus reads."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.proxy.serving.service import Service


def metrics_route(service: Service) -> Route:
    async def endpoint(_: Request) -> Response:
        return Response(await service.metrics(), media_type=CONTENT_TYPE_LATEST)

    return Route("/metrics", endpoint)
