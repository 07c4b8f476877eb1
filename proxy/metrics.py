"""Prometheus figures for the queue, the time to first token and the cache."""

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tapster.presets.serving.history import Record
from tapster.presets.serving.service import Service

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)


def metrics_route(service: Service) -> Route:
    registry = prometheus.CollectorRegistry()

    def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"tapster_{name}", text, ["model", *labels], registry=registry)

    def histogram(name: str, text: str) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"tapster_{name}", text, ["model"], registry=registry, buckets=_SECONDS
        )

    for name, text, read in (
        ("queued_replies", "Replies that have not begun.", lambda: service.queued),
        ("open_requests", "Requests that are running or queued.", lambda: service.open_requests),
    ):
        prometheus.Gauge(f"tapster_{name}", text, registry=registry).set_function(read)
    replies = counter("replies", "Replies, by how they ended.", "finish")
    read_tokens = counter("prompt_tokens", "Prompt tokens: exact, moved or evaluated.", "origin")
    written_tokens = counter("reply_tokens", "Tokens written.")
    first_token = histogram("first_token_seconds", "From a request to its first token.")
    queue = histogram("queue_seconds", "Time in the engine's queue.")

    def count(record: Record) -> None:
        replies.labels(record.model, record.done.finish if record.done else "error").inc()
        if record.first_token_seconds is not None:
            first_token.labels(record.model).observe(record.first_token_seconds)
        if record.done:
            usage = record.done.usage
            queue.labels(record.model).observe(usage.queue_seconds)
            written_tokens.labels(record.model).inc(usage.reply_tokens)
            for origin in ("exact", "moved", "evaluated"):
                read_tokens.labels(record.model, origin).inc(getattr(usage, f"{origin}_tokens"))

    async def endpoint(_: Request) -> Response:
        return Response(
            prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST
        )

    service.history.listeners.append(count)
    return Route("/metrics", endpoint)
