"""The app's route table, with its placeholders filled in."""

import re

from tapster.cli.app import build_app
from tapster.proxy.config import load_config
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.service import Service
from tapster.webui.site import Site


def route_table() -> list[tuple[str, str]]:
    """Pairs of a method, or "WS", and a path."""
    config = load_config(None, {})
    service = Service(config, None)
    return [
        (method, re.sub(r"\{.*?\}", "1", route.path))
        for route in build_app(service, Embedders(config), Site(service), config).routes
        for method in sorted(getattr(route, "methods", {"WS"}) - {"HEAD"})
    ]
