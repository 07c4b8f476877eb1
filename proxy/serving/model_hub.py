"""Looks for models on the hub, and downloads them. Only the owner's request contacts it."""

import asyncio
import re
import tomllib
from functools import partial
from pathlib import Path

from tapster.native.errors import RequestError, StartupError, TapsterError
from tapster.native.memory import Fit
from tapster.proxy.builds.choice import find_library
from tapster.proxy.models.downloads import Downloads, delete_downloaded
from tapster.proxy.models.files import hub, hub_cache
from tapster.proxy.models.files.locate import REPO
from tapster.proxy.models.finding import find_apart
from tapster.proxy.models.quants import Quant, Repo
from tapster.proxy.progress import Watch
from tapster.proxy.remembered import ModelChoices
from tapster.proxy.serving.model_library import Listed, ModelLibrary, NotListed

_CATALOGUE = Path(__file__).parents[1] / "models/catalogue.toml"
_NAMED = re.compile(rf"(?:(?:https?://)?(?:huggingface|hf)\.co/)?({REPO.pattern})(?:[/:?#].*)?")
_MOST_FOUND, _REPOS_KEPT = 20, 8


class ModelHub:
    def __init__(self, library: ModelLibrary) -> None:
        self._library = library
        self.downloads = Downloads(library.remembered)
        self.catalogue = tomllib.loads(_CATALOGUE.read_text("utf-8"))
        self.repos: dict[str, Repo] = {}
        # Of getting llama.cpp, which the first fit waits for.
        self.preparing = Watch()
        self._measuring: asyncio.Task[None] | None = None

    @staticmethod
    def repo_in(typed: str) -> str | None:
        """From its name, or from the address of any of its pages."""
        found = _NAMED.fullmatch(typed)
        return found[1] if found else None

    async def search(self, words: str) -> list[str]:
        def find() -> list[str]:
            with hub.explain_failures(words):
                return hub_cache.search(words, _MOST_FOUND)

        return await find_apart(find)

    async def look_at(self, name: str) -> None:
        """Lists its quants, and begins to measure them."""

        def list_files() -> hub_cache.Listing:
            with hub.explain_failures(name):
                return hub.latest_listing(name)

        repo = Repo(await find_apart(list_files))
        if self._measuring:
            self._measuring.cancel()
        kept = [(other.name, other) for other in self.repos.values() if other.is_measured]
        self.repos = dict(kept[-_REPOS_KEPT:]) | {name: repo}
        self._measuring = self._library.spawn(self._measure(repo))

    async def _measure(self, repo: Repo) -> None:
        config, self.preparing = self._library.config, Watch()
        try:
            await find_apart(partial(find_library, config, config.for_chosen), self.preparing)
        except TapsterError as error:
            repo.give_up(error)
            return
        self.preparing = Watch()
        await repo.measure(
            lambda quant: self.dry_run(quant, self._library.manager.choices_for(quant.path))
        )

    def quant(self, id: str) -> Quant | None:
        return next((q for repo in self.repos.values() for q in repo.quants if q.id == id), None)

    async def dry_run(self, quant: Quant, choices: ModelChoices) -> Fit:
        async def run(folder: Path) -> Fit:
            own = _with_projector(quant, choices, folder)
            try:
                return await self._library.dry_run(
                    self._library.entry_for(folder / quant.file), own
                )
            except StartupError as error:
                raise StartupError(
                    str(error).replace(str(folder / quant.file), quant.name)
                ) from None

        return await quant.dry_run(run)

    async def download(self, quant: Quant, choices: ModelChoices | None) -> None:
        choices = choices or self._library.manager.choices_for(quant.path)
        has_own = quant.projector and choices.mmproj is None and choices.mmproj_auto is None
        names = [name for name in quant.files if has_own or name != quant.projector]
        choices = _with_projector(quant, choices, quant.listing.snapshot)
        self.resume(await asyncio.to_thread(self.downloads.add, quant.listing, names, choices))

    def resume(self, path: Path) -> None:
        self._library.spawn(self._download_and_load(path))

    async def _download_and_load(self, path: Path) -> None:
        """It is loaded unless the owner has chosen another meanwhile."""
        library = self._library
        chosen = library.manager.choices_made
        if await self.downloads.run(path) and chosen == library.manager.choices_made:
            await library.manager.choose(library.entry_for(path), "it has been downloaded")

    def may_delete(self, listed: Listed) -> bool:
        """It looks at the disk."""
        origin = listed.file and listed.file.origin
        return bool(origin and hub_cache.is_own(*origin))

    async def delete(self, listed: Listed) -> None:
        if not listed.file:
            raise NotListed
        if not await asyncio.to_thread(self.may_delete, listed):
            raise RequestError("Tapster deletes only the models that it has downloaded.")
        if listed.model:
            await self._library.manager.withdraw(listed.model)
        try:
            await asyncio.to_thread(self._delete, listed)
        except OSError as error:
            raise RequestError(f"{listed.name} was not deleted: {error.strerror}.") from error

    def _delete(self, listed: Listed) -> None:
        assert listed.file
        delete_downloaded(listed.file)
        with self._library.remembered.changing() as remembered:
            remembered.models.pop(path := str(listed.file.path), None)
            remembered.last_model = None if remembered.last_model == path else remembered.last_model


def _with_projector(quant: Quant, choices: ModelChoices, folder: Path) -> ModelChoices:
    """A repo's projector may be in another folder than the model, or have an unrelated name."""
    if quant.projector and choices.mmproj is None and choices.mmproj_auto is None:
        return choices.model_copy(update={"mmproj": str(folder / quant.projector)})
    return choices
