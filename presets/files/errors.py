"""A file that cannot be used."""

from pathlib import Path

from tapster.native.errors import RequestError


class BadFile(RequestError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, str(cause)
