"""A local LLM server that evaluates only what changed in a chat."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tapster.proxy.api import Model, RequestError, TapsterError, open_model

__all__ = ["Model", "RequestError", "TapsterError", "open_model"]


def __getattr__(name: str) -> object:
    # Looked up late, since the engine's process imports this package and needs none of the proxy.
    if name in __all__:
        return getattr(import_module("tapster.proxy.api"), name)
    raise AttributeError(f"module 'tapster' has no attribute {name!r}")
