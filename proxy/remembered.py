"""What the owner has chosen on the page. Flags and the config file win over all of it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from tapster.native.errors import Unavailable
from tapster.native.replacing import move_into_place
from tapster.native.settings import CacheType, GpuLayers, Settings, TokenCount

log = logging.getLogger(__name__)

FILE_NAME = "remembered.json"


class ModelChoices(Settings):
    """They mean what they do under [[models]]. None leaves the choice to Tapster."""

    ctx_size: TokenCount | None = None
    gpu_layers: GpuLayers | None = None
    cache_type_k: CacheType | None = None
    cache_type_v: CacheType | None = None
    mmproj: str | None = None
    mmproj_auto: bool | None = None
    model_draft: str | None = None


class Wanted(BaseModel):
    """A download that has not finished."""

    repo: str
    commit: str
    # Of all the repo's files.
    sums: dict[str, str | None]
    # Of those to download. The model's first part comes first.
    sizes: Annotated[dict[str, int], Field(min_length=1)]

    @property
    def names(self) -> list[str]:
        return [*self.sizes]


class Choices(BaseModel):
    folders: list[str] = []
    last_model: str | None = None
    # By the model's path, as are the downloads.
    models: dict[str, ModelChoices] = {}
    downloads: dict[str, Wanted] = {}
    embedding_model: str | None = None
    allowed_origins: list[str] = []
    # Set while Tapster is open to phones.
    phone_key: str | None = None
    signed_out: list[str] = []


class Remembered:
    def __init__(self, folder: Path | None = None, problem: str | None = None) -> None:
        """With no folder, or a problem with it, changes last only as long as the process."""
        self.now, self._lock = Choices(), threading.Lock()
        self._file = folder / FILE_NAME if folder and not problem else None
        if folder and (folder / FILE_NAME).is_file():
            self._read(folder / FILE_NAME)

    def _read(self, file: Path) -> None:
        try:
            self.now = Choices.model_validate_json(file.read_text("utf-8-sig"))
        except (OSError, UnicodeDecodeError, ValidationError):
            log.warning(
                "%s cannot be read, so what you choose on the page lasts only until Tapster "
                "stops. Mend it, or delete it to choose anew.",
                file,
            )
            self._file = None

    def choices_for(self, model: Path) -> ModelChoices:
        return self.now.models.get(str(model), ModelChoices())

    @contextmanager
    def changing(self) -> Iterator[Choices]:
        """It waits for the disk. If that fails, nothing changes."""
        with self._lock:
            yield (changed := self.now.model_copy(deep=True))
            if self._file and changed != self.now:
                self._write(self._file, changed)
            self.now = changed

    @staticmethod
    def _write(file: Path, choices: Choices) -> None:
        partial = file.with_suffix(".partial")
        try:
            # It may hold a key.
            partial.touch(mode=0o600)
            partial.write_text(choices.model_dump_json(indent=2, exclude_defaults=True), "utf-8")
            move_into_place(partial, file)
        except OSError as error:
            raise Unavailable(f"{file} cannot be written: {error.strerror}.") from error
