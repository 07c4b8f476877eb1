"""Loads a model's projector, and builds the gallery around it."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from tapster.native.cache.gallery import Gallery
from tapster.native.errors import StartupError
from tapster.native.libllama.devices import Gpu
from tapster.native.libllama.model import Model
from tapster.native.libllama.projector import Projector, TileShape
from tapster.native.loading.identity import file_identity
from tapster.native.settings import ModelSettings, ProjectorFile

log = logging.getLogger(__name__)

_LARGE_PICTURE = (4096, 4096)


def open_gallery(
    file: ProjectorFile,
    model: Model,
    gpu: Gpu | None,
    settings: ModelSettings,
    step: int,
    cleanup: ExitStack,
) -> Gallery | None:
    gpu = gpu if file.may_use_gpu else None
    threads, identity = settings.threads_batch or settings.threads or 1, file_identity(file.path)
    try:
        projector = Projector(file, model, gpu, threads)
        if projector.looks_both_ways and _largest_tile(projector) > step:
            # Such a model must read a whole tile in one step, so its pictures are scaled down.
            projector.close()
            least = file.least_tokens and min(file.least_tokens, step)
            file = replace(file, least_tokens=least, most_tokens=step)
            projector = Projector(file, model, gpu, threads)
    except StartupError as error:
        if file.is_required:
            raise
        log.warning("%s The model runs without pictures.", error)
        return None
    cleanup.callback(projector.close)
    gallery = Gallery(projector, repr((identity, file.least_tokens, file.most_tokens)), step)
    cleanup.callback(gallery.close)
    log.info(
        "The model sees pictures through %s, on the %s. --no-mmproj saves its memory.",
        file.path.name,
        "GPU" if gpu else "CPU",
    )
    return gallery


def _largest_tile(projector: Projector) -> int:
    layout = projector.layout(*_LARGE_PICTURE)
    return max(part.cells for part in layout if isinstance(part, TileShape))
