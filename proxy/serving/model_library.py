"""The models that the owner can load: listing them, their settings, and switching between them."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tapster.native.errors import RequestError, TapsterError
from tapster.native.memory import Fit
from tapster.proxy.config import Config, ModelEntry
from tapster.proxy.models import shelf
from tapster.proxy.models.configured import ConfiguredModel
from tapster.proxy.models.local import LocalSource, fixed_keys, with_choices
from tapster.proxy.models.manager import ModelManager
from tapster.proxy.models.shelf import Shelved
from tapster.proxy.remembered import ModelChoices, Remembered
from tapster.proxy.serving.embedders import Embedders

log = logging.getLogger(__name__)

_USUAL_FOLDERS = ("~/Downloads", "~/.lmstudio/models", "~/.cache/lm-studio/models", "~/models")


class NotListed(RequestError):
    def __init__(self) -> None:
        super().__init__("There is no such model. Its file may have been moved or deleted.")


@dataclass(frozen=True)
class Listed:
    """A model's file, its state in the manager, or both."""

    file: Shelved | None
    model: ConfiguredModel | None

    @property
    def name(self) -> str:
        return self.model.name if self.model else self.file.name if self.file else ""

    @property
    def id(self) -> str:
        return self.file.id if self.file else shelf.id_of(self.name)

    @property
    def state(self) -> str:
        """In llama-server's words."""
        if self.model and self.model.is_loading:
            return "loading"
        return "loaded" if self.model and self.model.loaded else "unloaded"


class ModelLibrary:
    def __init__(
        self, config: Config, remembered: Remembered, manager: ModelManager, embedders: Embedders
    ) -> None:
        self.config, self.remembered, self.manager = config, remembered, manager
        self._embedders = embedders
        self._tasks: set[asyncio.Task[Any]] = set()
        # Dry runs take turns, since each starts llama.cpp on the GPU.
        self._measuring = asyncio.Lock()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def folders(self) -> list[str]:
        return [*dict.fromkeys([*self.config.models_dir, *self.remembered.now.folders])]

    def suggested_folders(self) -> list[str]:
        usual = (str(Path(folder).expanduser()) for folder in _USUAL_FOLDERS)
        return [path for path in usual if os.path.isdir(path) and path not in self.folders]

    def add_folder(self, typed: str) -> None:
        """Explorer copies a path with quotes around it. A model's file stands for its folder."""
        folder = Path(os.path.expanduser(typed.strip("\"' ")))
        folder = folder.parent if os.path.isfile(folder) else folder
        if not (folder.is_absolute() and os.path.isdir(folder)):
            raise RequestError(f"There is no folder {folder}. Give its whole path.")
        with self.remembered.changing() as remembered:
            remembered.folders = [*dict.fromkeys([*remembered.folders, str(folder)])]

    def remove_folder(self, folder: str) -> None:
        with self.remembered.changing() as remembered:
            remembered.folders = [other for other in remembered.folders if other != folder]

    def files(self) -> list[Shelved]:
        """It walks the folders. A model that was once loaded stays listed, wherever it is."""
        known = [*(m.path for m in self.manager.configured), *map(Path, self.remembered.now.models)]
        folders = [Path(folder).expanduser().absolute() for folder in self.folders]
        return shelf.scan([*folders, self.config.data_dir / "models"], filter(None, known))

    async def listed(self) -> list[Listed]:
        files = await asyncio.to_thread(self.files)
        self.manager.listed_names |= {file.name.casefold() for file in files}
        by_path: dict[Path | None, Shelved] = {file.path: file for file in files}
        known = [Listed(by_path.pop(m.path, None), m) for m in self.manager.configured]
        return [*known, *(Listed(file, None) for file in by_path.values() if file.kind == "chat")]

    async def find(self, name: str) -> Listed:
        """By its id or its name."""
        wanted = name.strip().casefold().removesuffix(".gguf")
        for listed in await self.listed():
            if wanted in (listed.id, listed.name.casefold()):
                return listed
            if listed.model and listed.model.answers_to(name):
                return listed
        raise NotListed

    def entry_for(self, path: Path, name: str | None = None) -> ModelEntry:
        """The config's entry for this file, or else a new one."""
        if model := next((m for m in self.manager.configured if m.path == path), None):
            return model.entry
        entry = self.config.for_chosen
        return entry.model_copy(update={"model": str(path), "alias": entry.alias or name})

    def fixed(self, path: Path) -> set[str]:
        """The settings that a flag or the config file has made."""
        embedding = {"embedding_model"} if self.config.embedding_model else set()
        return fixed_keys(self.entry_for(path)) | embedding

    def settings(self, path: Path) -> ModelEntry:
        return with_choices(self.entry_for(path), self.manager.choices_for(path))

    def load(self, listed: Listed, choices: ModelChoices | None = None) -> asyncio.Task[None]:
        wanted = listed.model or (listed.file and self.entry_for(listed.file.path, listed.name))
        assert wanted
        return self.manager.choose(wanted, "it was chosen", choices)

    def unload(self, listed: Listed) -> None:
        if listed.model and not listed.model.is_local:
            raise RequestError(f"Another server runs {listed.name}, so Tapster cannot unload it.")
        if listed.model:
            self.manager.unload(listed.model)

    async def dry_run(self, entry: ModelEntry, choices: ModelChoices) -> Fit:
        source = LocalSource(entry, self.config, None, lambda _: choices)
        async with self._measuring:
            infos = (model.loaded.info for model in self.manager.configured if model.loaded)
            return await source.dry_run(next((info.fit for info in infos if info.fit), None))

    async def load_embedders(self, *, must_stay_up: bool) -> None:
        try:
            await self._embedders.load()
        except TapsterError as error:
            if not must_stay_up:
                raise
            log.error("%s", error)
        if (name := self.remembered.now.embedding_model) and not self.config.embedding_model:
            await self.use_embedder(name)

    async def use_embedder(self, name: str | None) -> None:
        try:
            await self._embedders.use(name)
            await asyncio.to_thread(self._remember_embedder, name)
        except TapsterError as error:
            log.error("The embedding model is not available. %s", error)

    def _remember_embedder(self, name: str | None) -> None:
        with self.remembered.changing() as remembered:
            remembered.embedding_model = name
