"""One model that requests may ask for: loaded or not, and how many requests are using it."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from tapster.native.backend import ModelInfo
from tapster.presets.building.probe_turns import probe_turns
from tapster.presets.building.recognition import KOBOLD_PREFIX
from tapster.presets.families.chat_formats.named import chat_format
from tapster.presets.families.chat_template import ChatTemplate
from tapster.presets.families.sandbox import Sandbox
from tapster.presets.files.schema import read_sampling
from tapster.presets.settings.model_file import recommended_settings
from tapster.proxy.config import ModelEntry
from tapster.proxy.models.loaded import LoadedModel
from tapster.proxy.models.local import LocalSource
from tapster.proxy.models.remote import RemoteSource
from tapster.proxy.progress import Watch


class ConfiguredModel:
    def __init__(
        self, entry: ModelEntry, source: LocalSource | RemoteSource, *, is_chosen: bool = False
    ) -> None:
        # The first of the source's names is shown until the backend gives its own.
        self.entry, self.source = entry, source
        # Local models take turns in memory.
        self.is_local = not entry.backend
        self.is_named = entry.model is not None
        # By the owner, and not by the config. It is offered until another is chosen.
        self.is_chosen = is_chosen
        self.idle_seconds = entry.unload_after if self.is_local else None
        self.loaded: LoadedModel | None = None
        # Outlives an unload, so that a frontend's polling loads nothing.
        self.last_loaded: LoadedModel | None = None
        self.problem: str | None = None
        self.is_loading = self.is_unloading = False
        self.loaded_share: float | None = None
        self.fetching = asyncio.Lock()
        self.users = 0
        self.unused = asyncio.Event()
        self.unused.set()
        self.idle_timer: asyncio.TimerHandle | None = None

    @property
    def info(self) -> ModelInfo | None:
        return self.last_loaded.info if self.last_loaded else None

    @property
    def name(self) -> str:
        return self.info.name if self.info else self.source.names[0]

    @property
    def path(self) -> Path | None:
        """A local model's file, once that is known."""
        if isinstance(self.source, LocalSource) and self.source.spec:
            return self.source.spec.path
        return Path(self.entry.model) if self.is_chosen and self.entry.model else None

    @property
    def is_starter(self) -> bool:
        return self.is_local and not self.is_named

    @property
    def progress(self) -> Watch:
        """While it is loading."""
        if isinstance(self.source, LocalSource) and self.source.watch.work:
            return self.source.watch
        return Watch(f"Loading {self.name}", self.loaded_share)

    @property
    def context(self) -> int | None:
        """Known once it has been loaded."""
        return self.info.context if self.info else None

    @property
    def may_reason(self) -> bool:
        """Also true until it has been loaded."""
        last = self.last_loaded
        return last is None or last.builder.template.family.thinks or not last.template_source

    @property
    def is_ready(self) -> bool:
        return self.loaded is not None and not self.loaded.must_load_again

    @property
    def why_load(self) -> str:
        """For the log, when a request finds it not ready."""
        is_outdated = self.loaded is not None and self.problem is None
        return "its file has changed" if is_outdated else "a request needs it"

    def answers_to(self, name: str) -> bool:
        wanted, own = name.strip().casefold(), map(str.casefold, (self.name, *self.source.names))
        return any(wanted in (known, KOBOLD_PREFIX + known) for known in own)

    async def load(self, sandbox: Sandbox, on_failure: Callable[[str], object]) -> None:
        backend = await self.source.open(self._report, on_failure)
        template = ChatTemplate(backend.info, sandbox, chat_format(self.entry.chat_format))
        await asyncio.to_thread(template.learn_family)
        if backend.info.wants_probe:
            await backend.start_probe(await asyncio.to_thread(probe_turns, template))
        defaults = recommended_settings(backend.info.sampling) | read_sampling(self.entry.defaults)
        self.loaded = self.last_loaded = LoadedModel(backend, template, defaults)
        self.problem = None

    def _report(self, share: float) -> None:
        self.loaded_share = share

    async def unload(self) -> None:
        loaded, self.loaded = self.loaded, None
        if loaded:
            await loaded.close()

    def hold(self) -> LoadedModel:
        assert self.loaded
        self.users += 1
        self.unused.clear()
        if self.idle_timer:
            self.idle_timer.cancel()
        return self.loaded
