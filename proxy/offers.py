"""Says how each configured model is found and opened."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from tapster.native.backend import Backend, Report
from tapster.native.process.supervisor import LocalBackend
from tapster.native.settings import EngineSpec, ModelSettings
from tapster.presets.files.schema import read_sampling
from tapster.presets.serving.slot import Offer, Opener
from tapster.proxy.config import Config, ModelEntry
from tapster.proxy.model_files import gguf_names

log = logging.getLogger(__name__)

STARTER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_FINDER_THREAD = "tapster-find-model"
_LOCAL_KEYS = {
    *(ModelSettings.model_fields.keys() - {"ctx_size"}),
    *("unload_after", "hf_pretrained_model_name_or_path", "hf_tokenizer_config_path"),
}


def offers(config: Config, cache_folder: Path | None) -> list[Offer]:
    return [
        Offer(
            names=_names(entry),
            is_local=not entry.backend,
            find=(_Remote(entry) if entry.backend else _Local(entry, config, cache_folder)).find,
            idle_seconds=None if entry.backend else entry.unload_after,
            chat_format=entry.chat_format,
            defaults=read_sampling(entry.defaults),
        )
        for entry in config.models
    ]


def is_downloading() -> bool:
    return any(thread.name == _FINDER_THREAD for thread in threading.enumerate())


def _names(entry: ModelEntry) -> tuple[str, ...]:
    if entry.backend:
        return (entry.alias or entry.model or urlsplit(entry.backend[0]).netloc,)
    model = entry.model or STARTER_MODEL
    return (entry.alias,) if entry.alias else (gguf_names.model_name(Path(model).name), model)


class _Remote:
    def __init__(self, entry: ModelEntry) -> None:
        self._entry = entry
        if idle := sorted(entry.model_dump(include=_LOCAL_KEYS, exclude_defaults=True)):
            log.warning("These have no effect on a backend: %s.", ", ".join(idle))

    async def find(self) -> Opener:
        return self._open

    async def _open(self, report: Report, on_failure: Callable[[str], object]) -> Backend:
        # Imported late, so that a server with only local models holds no HTTP client.
        from tapster.proxy.backends.fleet import Fleet

        return await Fleet.open(self._entry)


class _Local:
    def __init__(self, entry: ModelEntry, config: Config, cache_folder: Path | None) -> None:
        self._entry, self._config, self._cache_folder = entry, config, cache_folder
        self._opener: Opener | None = None

    async def find(self) -> Opener:
        if self._opener is None:
            found: Future[Opener] = Future()
            found.set_running_or_notify_cancel()

            def run() -> None:
                try:
                    found.set_result(self._locate())
                except Exception as error:
                    found.set_exception(error)

            # A download cannot be interrupted, and a pool's thread would hold up the exit.
            threading.Thread(target=run, name=_FINDER_THREAD, daemon=True).start()
            self._opener = await asyncio.wrap_future(found)
        return self._opener

    def _locate(self) -> Opener:
        from tapster.proxy.model_files.locate import locate_model
        from tapster.proxy.model_files.other_tokenizer import locate_tokenizer

        entry, config = self._entry, self._config
        if entry.model is None:
            log.warning(
                "No model was named, so Tapster runs %s. It is only a starter: for a better one, "
                "add --model FILE.gguf or --model OWNER/REPO:Q4_K_M.",
                STARTER_MODEL,
            )
        file = locate_model(entry.model or STARTER_MODEL, config.data_dir / "models")
        other = locate_tokenizer(
            entry.hf_pretrained_model_name_or_path, entry.hf_tokenizer_config_path
        )
        # The child knows only the engine's own types.
        settings = ModelSettings(
            **{name: getattr(entry, name) for name in ModelSettings.model_fields}
        )
        name = entry.alias or file.name
        spec = EngineSpec(file.path, name, settings, config.cache, self._cache_folder, other.file)

        async def open_backend(report: Report, on_failure: Callable[[str], object]) -> Backend:
            backend = await LocalBackend.open(spec, report, on_failure)
            backend.info = replace(
                backend.info,
                chat_template=other.chat_template or backend.info.chat_template,
                bos=other.bos or backend.info.bos,
                eos=other.eos or backend.info.eos,
            )
            return backend

        return open_backend
