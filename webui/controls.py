"""What the owner can do with the server itself, from the page."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tapster.proxy.http.keys import Keys
from tapster.proxy.http.origins import Origins
from tapster.proxy.http.phone import Phone
from tapster.proxy.serving.model_library import ModelLibrary
from tapster.proxy.serving.problems import Problems

if TYPE_CHECKING:
    from tapster.proxy.serving.model_hub import ModelHub


@dataclass(frozen=True)
class Controls:
    models: ModelLibrary
    keys: Keys
    origins: Origins
    phone: Phone
    problems: Problems
    log_file: Path | None
    quit: Callable[[], object]

    @cached_property
    def hub(self) -> "ModelHub":
        # Imported late, so that a server whose models are never listed holds no HTTP client.
        from tapster.proxy.serving.model_hub import ModelHub

        return ModelHub(self.models)
