"""For what frontends send with every request: worth saying, but not every turn."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)
