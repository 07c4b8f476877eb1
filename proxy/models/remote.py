"""Connects to a model that other servers run."""

import logging
from collections.abc import Callable
from urllib.parse import urlsplit

from tapster.native.backend import Backend, ReportProgress
from tapster.native.settings import ModelSettings
from tapster.proxy.config import ModelEntry

log = logging.getLogger(__name__)

_LOCAL_KEYS = {
    *(ModelSettings.model_fields.keys() - {"ctx_size"}),
    *(
        "unload_after",
        "hf_pretrained_model_name_or_path",
        "hf_tokenizer_config_path",
        "chat_template_file",
        "lora",
        "mmproj",
    ),
}


class RemoteSource:
    def __init__(self, entry: ModelEntry) -> None:
        self._entry = entry
        self.names: tuple[str, ...] = (
            entry.alias or entry.model or urlsplit(entry.backend[0]).netloc,
        )
        if idle := sorted(entry.model_dump(include=_LOCAL_KEYS, exclude_defaults=True)):
            log.warning("These have no effect on a backend: %s.", ", ".join(idle))

    async def fetch(self, *, afresh: bool = False) -> None:
        """A remote model needs no files here."""

    async def open(self, report: ReportProgress, on_failure: Callable[[str], object]) -> Backend:
        # Imported late, so that a server with only local models holds no HTTP client.
        from tapster.proxy.backends.remote import RemoteBackend

        return await RemoteBackend.open(self._entry)
