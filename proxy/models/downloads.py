"""The models that the owner is downloading. A paused one outlasts a restart."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tapster.native.errors import RequestError, TapsterError
from tapster.native.loading.split_files import parts_of
from tapster.proxy.models.files import gguf_names, hub, hub_cache
from tapster.proxy.models.files.hub_cache import Listing
from tapster.proxy.models.finding import find_apart
from tapster.proxy.models.shelf import Shelved, id_of
from tapster.proxy.progress import Stopped, Watch
from tapster.proxy.remembered import ModelChoices, Remembered, Wanted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    id: str
    name: str
    repo: str
    done: int
    size: int
    is_running: bool
    is_pausing: bool
    problem: str | None


def _listing(wanted: Wanted) -> Listing:
    return Listing(wanted.repo, wanted.commit, wanted.sums, wanted.sizes)


def _fetch(wanted: Wanted) -> None:
    with hub.explain_failures(wanted.repo):
        hub_cache.fetch(_listing(wanted), wanted.names)


def delete_downloaded(model: Shelved) -> None:
    """With the last model of its repo, the projector goes too."""
    assert model.origin
    repo, name = model.origin
    for part in parts_of(name):
        hub_cache.delete(repo, part)
    snapshots = hub_cache.snapshots(repo)
    left = [file.relative_to(top).as_posix() for top in snapshots for file in top.rglob("*.gguf")]
    for projector in () if gguf_names.list_models(left) else gguf_names.list_projectors(left):
        hub_cache.delete(repo, projector)


class Downloads:
    def __init__(self, remembered: Remembered) -> None:
        self._remembered = remembered
        self._running: dict[str, Watch] = {}
        self._problems: dict[str, str] = {}

    def listed(self) -> list[Download]:
        """It looks at the disk."""
        return [self._describe(*pair) for pair in self._remembered.now.downloads.items()]

    def _describe(self, path: str, wanted: Wanted) -> Download:
        listing, watch = _listing(wanted), self._running.get(path)
        return Download(
            id_of(path),
            gguf_names.model_name(wanted.names[0]),
            wanted.repo,
            sum(hub_cache.bytes_here(listing, name) for name in wanted.names),
            sum(wanted.sizes.values()),
            is_running=watch is not None,
            is_pausing=bool(watch and watch.stop.is_set()),
            problem=self._problems.get(path),
        )

    def path_of(self, id: str) -> Path:
        for path in self._remembered.now.downloads:
            if id_of(path) == id:
                return Path(path)
        raise RequestError("That download has finished, or has been cancelled.")

    def add(self, listing: Listing, names: list[str], choices: ModelChoices) -> Path:
        """It waits for the disk. Gives the place where the model will be."""
        path = listing.snapshot / names[0]
        sizes = {name: listing.sizes[name] for name in names}
        with self._remembered.changing() as remembered:
            remembered.models[str(path)] = choices
            remembered.downloads[str(path)] = Wanted(
                repo=listing.repo, commit=listing.commit, sums=listing.files, sizes=sizes
            )
        return path

    async def run(self, path: Path) -> bool:
        """Whether this call has finished it."""
        key = str(path)
        if key in self._running or not (wanted := self._remembered.now.downloads.get(key)):
            return False
        self._running[key] = Watch()
        self._problems.pop(key, None)
        try:
            await find_apart(partial(_fetch, wanted), self._running[key])
            await asyncio.to_thread(self._forget, key)
        except Stopped:
            return False
        except TapsterError as error:
            self._problems[key] = str(error)
            log.error("%s", error)
            return False
        finally:
            del self._running[key]
        return True

    def pause(self, path: Path) -> None:
        if watch := self._running.get(str(path)):
            watch.stop.set()

    def cancel(self, path: Path) -> None:
        """It waits for the disk. What has come is deleted."""
        if str(path) in self._running:
            raise RequestError("Pause the download first.")
        wanted = self._remembered.now.downloads[str(path)]
        others = [each for each in self._remembered.now.downloads.values() if each is not wanted]
        shared = {name for other in others if other.repo == wanted.repo for name in other.names}
        for name in {*wanted.names} - shared:
            hub_cache.delete_partial(wanted.repo, name)
        self._forget(str(path))

    def _forget(self, key: str) -> None:
        with self._remembered.changing() as remembered:
            remembered.downloads.pop(key, None)
