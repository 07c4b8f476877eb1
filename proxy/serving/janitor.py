"""Looks after the disk cache for as long as a server runs, whichever models are loaded."""

import asyncio
import itertools
from contextlib import suppress

from tapster.native.cache.disk.file_names import delete_expired
from tapster.proxy.serving.service import Service

# `--clear-cache` makes a file of this name in the cache's folder, and waits until it has gone.
FORGET_NAME = "forget"
_LOOK_SECONDS = 1
_LOOKS_PER_EXPIRY = 3600


async def look_after_cache(service: Service) -> None:
    if (folder := service.cache_folder) is None:
        return
    wish = folder / FORGET_NAME
    for number in itertools.count():
        # It is tried again at the next look.
        with suppress(OSError):
            if number % _LOOKS_PER_EXPIRY == 0:
                await asyncio.to_thread(delete_expired, folder)
            if await asyncio.to_thread(wish.exists):
                await service.forget_all()
                await asyncio.to_thread(wish.unlink)
        await asyncio.sleep(_LOOK_SECONDS)
