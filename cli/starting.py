"""Decides which model a server starts with, and loads it."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tapster.native.errors import StartupError, TapsterError
from tapster.proxy.config import Config
from tapster.proxy.models.files.locate import has_several_models
from tapster.proxy.models.local import LocalSource
from tapster.proxy.remembered import ModelChoices, Remembered
from tapster.proxy.serving.model_library import ModelLibrary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    config: Config
    # Loaded in place of the config's, so that a failure leaves the page up.
    remembered_model: Path | None = None


def plan_start(config: Config, remembered: Remembered, *, wants_starter: bool = True) -> Start:
    first, last = config.models[0], remembered.now.last_model
    if first.backend or len(config.models) > 1:
        return Start(config)
    if first.model is None:
        if not last and wants_starter and not config.models_dir:
            return Start(config)
        return Start(config.without_models(), Path(last) if last else None)
    folder = Path(os.path.expanduser(first.model)).absolute()
    if not (os.path.isdir(folder) and has_several_models(folder)):
        return Start(config)
    config = config.model_copy(update={"models_dir": (str(folder), *config.models_dir)})
    is_inside = last and Path(last).is_relative_to(folder)
    return Start(config.without_models(), Path(last) if last and is_inside else None)


async def load_first_model(start: Start, library: ModelLibrary, *, must_stay_up: bool) -> None:
    """Raises `StartupError` if the user named the model, and is at a terminal to hear of it."""
    manager = library.manager
    if start.remembered_model and not manager.choices_made:
        await manager.choose(library.entry_for(start.remembered_model), "it was used last")
        return
    try:
        await manager.start()
    except StartupError as error:
        # Only the page can take back a setting that was made there.
        sources = (model.source for model in manager.configured)
        was_set = any(isinstance(s, LocalSource) and s.choices != ModelChoices() for s in sources)
        if not (must_stay_up or was_set):
            raise
        if len(manager.configured) == 1:
            log.error("%s", error)
        manager.open()
    else:
        with suppress(TapsterError):
            await manager.remember(manager.named(""))
