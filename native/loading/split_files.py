"""The files of a model that is split into parts."""

import re

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def parts_of(file: str) -> list[str]:
    """Every file of the model that `file` belongs to, in order."""
    match = PART.search(file)
    if match is None or int(match[2]) == 0:
        return [file]
    before, after = file[: match.start(1)], file[match.end(1) :]
    return [f"{before}{index:05}{after}" for index in range(1, int(match[2]) + 1)]
