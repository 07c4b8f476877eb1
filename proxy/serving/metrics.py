"""Prometheus figures for the queue, the time to first token and the cache."""

import prometheus_client as prometheus

from tapster.native.backend import Status
from tapster.native.events import Done

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._queued = self._gauge("queued_replies", "Replies that have not begun.")
        self._open = self._gauge("open_requests", "Requests that are running or queued.")
        self._drift = self._gauge("drift", "Recent spliced replies' KL divergence.", "model")
        self._idle = self._gauge("idle_tokens", "Tokens evaluated in idle time.", "model")
        self._replies = self._counter("replies", "Replies, by how they ended.", "finish")
        self._read = self._counter(
            "prompt_tokens", "Prompt tokens: exact, moved or evaluated.", "origin"
        )
        self._written = self._counter("reply_tokens", "Tokens written.")
        self._first_token = self._histogram(
            "first_token_seconds", "From a request to its first token."
        )
        self._queue = self._histogram("queue_seconds", "Time in the engine's queue.")

    def _gauge(self, name: str, text: str, *labels: str) -> prometheus.Gauge:
        return prometheus.Gauge(f"tapster_{name}", text, labels, registry=self._registry)

    def _counter(self, name: str, text: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(
            f"tapster_{name}", text, ["model", *labels], registry=self._registry
        )

    def _histogram(self, name: str, text: str) -> prometheus.Histogram:
        return prometheus.Histogram(
            f"tapster_{name}", text, ["model"], registry=self._registry, buckets=_SECONDS
        )

    def count(self, model: str, done: Done | None, first_token_seconds: float | None) -> None:
        """A reply that failed has no `done`."""
        self._replies.labels(model, done.finish if done else "error").inc()
        if first_token_seconds is not None:
            self._first_token.labels(model).observe(first_token_seconds)
        if done:
            usage = done.usage
            self._queue.labels(model).observe(usage.queue_seconds)
            self._written.labels(model).inc(usage.reply_tokens)
            for origin in ("exact", "moved", "evaluated"):
                self._read.labels(model, origin).inc(getattr(usage, f"{origin}_tokens"))

    def exposition(
        self, queued_replies: int, open_requests: int, statuses: dict[str, Status]
    ) -> bytes:
        for model, status in statuses.items():
            self._idle.labels(model).set(status.idle_tokens)
            if status.drift is not None:
                self._drift.labels(model).set(status.drift)
        self._queued.set(queued_replies)
        self._open.set(open_requests)
        return prometheus.generate_latest(self._registry)
