"""The app's route table, with its placeholders filled in."""

import re

from tapster.cli.server import Server, Surroundings
from tapster.cli.starting import Start
from tapster.proxy.config import load_config
from tapster.proxy.remembered import Remembered


def route_table() -> list[tuple[str, str]]:
    """Pairs of a method, or "WS", and a path."""
    server = Server(Start(load_config(None, {})), Remembered(), Surroundings())
    return [
        (method, re.sub(r"\{.*?\}", "1", route.path))
        for route in server.config.app.routes
        for method in sorted(getattr(route, "methods", {"WS"}) - {"HEAD"})
    ]
