"""Keeps the log in a file of bounded size in the data folder."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from logging.handlers import RotatingFileHandler
from pathlib import Path
from platform import platform, python_version

from tapster.native.errors import StartupError
from tapster.native.process.exits import last_words_log

_NAME = "tapster.log"
_MOST_BYTES = 2 * 2**20
LINE = "%(asctime)s %(levelname)-7s %(message)s"


class _File(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by those who lose more than a line to it."""

    def note(self, level: int, text: str) -> None:
        self.handle(logging.LogRecord("tapster", level, "", 0, text, None, None))


@contextmanager
def log_to_file(folder: Path) -> Iterator[Path]:
    """Only for the Tapster that holds the folder. An error that stops it then names the file."""
    path = folder / _NAME
    file = _File(path, "a", _MOST_BYTES, 1, "utf-8", delay=True, errors="backslashreplace")
    file.setFormatter(logging.Formatter(LINE, "%Y-%m-%d %H:%M:%S"))
    file.note(
        logging.INFO, f"Tapster {version('tapster')}, Python {python_version()}, {platform()}"
    )
    last_words_log.setLevel(logging.DEBUG)
    last_words_log.propagate = False
    last_words_log.addHandler(file)
    logging.getLogger().addHandler(file)
    try:
        yield path
    except StartupError as error:
        file.note(logging.ERROR, str(error))
        raise StartupError(f"{error}\nThe log is in {path}.") from error
    except Exception as error:
        file.note(logging.ERROR, traceback.format_exc())
        raise StartupError(
            f"Tapster failed ({error!r}), and does not know why.\nThe log is in {path}."
        ) from error
    finally:
        for logger in (logging.getLogger(), last_words_log):
            logger.removeHandler(file)
        with suppress(OSError):
            file.close()
