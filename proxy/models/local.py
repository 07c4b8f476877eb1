"""Finds a local model's files, which may take a download, and starts its engine."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tapster.native.backend import Backend, ReportProgress
from tapster.native.errors import StartupError
from tapster.native.memory import MIB, Fit
from tapster.native.process.supervisor import LocalBackend, dry_run_apart
from tapster.native.settings import EngineSpec, ModelSettings
from tapster.proxy.builds.choice import find_library
from tapster.proxy.config import Config, ModelEntry
from tapster.proxy.models.files import conversions, gguf_names
from tapster.proxy.models.files.adapters import locate_adapters
from tapster.proxy.models.files.locate import locate_model
from tapster.proxy.models.files.other_tokenizer import OtherTokenizer, locate_tokenizer
from tapster.proxy.models.files.projectors import locate_projector
from tapster.proxy.models.finding import find_apart
from tapster.proxy.progress import Watch
from tapster.proxy.remembered import ModelChoices

log = logging.getLogger(__name__)

STARTER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SET_TOGETHER = ({"cache_type_k", "cache_type_v"}, {"mmproj", "mmproj_auto"})


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"The chat template {path} cannot be read: {error}.") from error


def with_choices(entry: ModelEntry, choices: ModelChoices) -> ModelEntry:
    """What the entry sets itself wins. A projector that has gone is left out."""
    fixed = fixed_keys(entry)
    chosen = {k: v for k, v in choices.model_dump(exclude_none=True).items() if k not in fixed}
    if not os.path.isfile(chosen.get("mmproj", "")):
        chosen.pop("mmproj", None)
    return entry.model_copy(update=chosen)


def fixed_keys(entry: ModelEntry) -> set[str]:
    fixed = entry.model_fields_set
    return fixed.union(*(pair for pair in _SET_TOGETHER if pair & fixed))


class LocalSource:
    def __init__(
        self,
        entry: ModelEntry,
        config: Config,
        cache_folder: Path | None,
        choices_for: Callable[[Path], ModelChoices] = lambda _: ModelChoices(),
    ) -> None:
        self._entry, self._config, self._cache_folder = entry, config, cache_folder
        self._choices_for = choices_for
        self.spec: EngineSpec | None = None
        self.choices, self.watch = ModelChoices(), Watch()
        self._tokenizer = OtherTokenizer()
        model = entry.model or STARTER_MODEL
        self.names: tuple[str, ...] = (
            (entry.alias,) if entry.alias else (gguf_names.model_name(Path(model).name), model)
        )

    async def fetch(self, *, afresh: bool = False) -> EngineSpec:
        """Does what needs no memory, such as a download."""
        if self.spec is None or afresh:
            try:
                self.spec = await find_apart(self._locate, self.watch)
            finally:
                self.watch = Watch()
        return self.spec

    def _locate(self) -> EngineSpec:
        entry, config = self._entry, self._config
        if entry.model is None:
            log.warning(
                "No model was named, so Tapster runs %s. It is only a starter: for a better one, "
                "open Models on Tapster's page, or add --model FILE.gguf.",
                STARTER_MODEL,
            )
        library = find_library(config, entry)
        file = locate_model(
            entry.model or f"{STARTER_MODEL}:{conversions.QUANT}", config.data_dir / "models"
        )
        self.choices = self._choices_for(file.path)
        entry = with_choices(entry, self.choices)
        self._tokenizer = locate_tokenizer(
            entry.hf_pretrained_model_name_or_path, entry.hf_tokenizer_config_path
        )
        if entry.chat_template_file:
            self._tokenizer = replace(
                self._tokenizer, chat_template=_read_template(entry.chat_template_file)
            )
        # The child knows only the engine's own types.
        settings = ModelSettings(
            **{name: getattr(entry, name) for name in ModelSettings.model_fields}
        ).model_copy(update={"model_draft": self._locate_draft(entry.model_draft)})
        name = entry.alias or file.name
        return EngineSpec(
            file.path,
            name,
            settings,
            library,
            config.cache,
            self._cache_folder,
            self._tokenizer.file,
            locate_adapters(entry, config.data_dir / "models"),
            locate_projector(entry, file),
        )

    def _locate_draft(self, name: str | None) -> str | None:
        if not name:
            return None
        try:
            return str(locate_model(name, self._config.data_dir / "models").path)
        except StartupError as error:
            log.warning("Tapster goes on without the draft model. %s", error)
            return None

    async def dry_run(self, in_place_of: Fit | None = None) -> Fit:
        """A model that is loaded now will give its memory back first."""
        spec = await self.fetch()
        if in_place_of:
            free = spec.settings.gpu_memory or [n / MIB for n in in_place_of.gpu_free_bytes]
            settings = spec.settings.model_copy(update={"gpu_memory": tuple(free)})
            spec = replace(spec, settings=settings, ram_free_bytes=in_place_of.ram_free_bytes)
        return await dry_run_apart(spec)

    async def open(self, report: ReportProgress, on_failure: Callable[[str], object]) -> Backend:
        assert self.spec
        backend, other = await LocalBackend.open(self.spec, report, on_failure), self._tokenizer
        backend.info = replace(
            backend.info,
            chat_template=other.chat_template or backend.info.chat_template,
            bos=other.bos or backend.info.bos,
            eos=other.eos or backend.info.eos,
        )
        return backend
