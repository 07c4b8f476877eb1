"""Lets a save name what it was made from, so that it never undoes another without a word."""

import hashlib
import json
from collections.abc import Mapping

from tapster.native.errors import RequestError


class Stale(RequestError):
    def __init__(self, what: str, version: str) -> None:
        super().__init__(
            f"Nothing was saved: {what} changed elsewhere after you opened this. "
            "Save again to put yours in its place."
        )
        # With this one, the same save goes through.
        self.version = version


def _tidy(value: object) -> object:
    # A browser sends back other line ends than it was given.
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    return list(map(_tidy, value)) if isinstance(value, list | tuple) else value


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_tidy(value)).encode()).hexdigest()[:10]


def version_of(fields: Mapping[str, object]) -> str:
    """A digest for each field, so that a save can tell which of them its user changed."""
    return "-".join(digest(fields[name]) for name in sorted(fields))


def changed_fields(
    version: str,
    stored: Mapping[str, object],
    sent: Mapping[str, object],
    labels: Mapping[str, str],
) -> list[str]:
    """Those of `sent` to write. With no version, it is taken to be made from `stored`."""
    digests = (version or version_of(stored)).split("-")
    if len(digests) != len(stored):
        raise Stale("the form", version_of(stored))
    opened = dict(zip(sorted(stored), digests, strict=True))
    changed = [
        name
        for name in stored
        if name in sent and digest(sent[name]) not in (opened[name], digest(stored[name]))
    ]
    if clashes := [name for name in changed if digest(stored[name]) != opened[name]]:
        opened |= {name: digest(stored[name]) for name in clashes}
        what = " and ".join(f'"{labels.get(name, name)}"' for name in clashes)
        raise Stale(what, "-".join(opened.values()))
    return changed
