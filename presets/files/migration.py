"""Takes over a data folder from before ids were recorded. It runs once.

Releases up to 53b55e5 knew a file with no id by its name, without the marks that many scripts
write vowels with. Their chats and their characters' files still hold such names.
"""

import re
from contextlib import suppress

from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.names import folded_name, referenced_stem, safe_stem
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.writing import write_files

_KINDS = {"card": "cards", "lorebooks": "lorebooks", "sampler": "samplers", "format": "formats"}


def _earlier_stem(name: str) -> str:
    return safe_stem(name, re.findall(r"[^\W_]+", folded_name(name)))


def earlier_ids(library: Library) -> dict[str, str]:
    """A file that bears such a name itself comes first."""
    ids = {stem: _earlier_stem(path.stem) for stem, path in library.characters.paths().items()}
    return dict(sorted(ids.items(), key=lambda item: item[0] != item[1]))


def mend_references(library: Library) -> None:
    for stem, path in library.characters.paths().items():
        if (file := library.characters.as_swept(stem)) and not path.is_relative_to(SHIPPED):
            mended: dict[str, object] = {}
            for key, kind in _KINDS.items():
                given, stems = getattr(file, key), library.file_sets[kind].paths()
                names = [given] if isinstance(given, str) else list(given)
                found = [
                    earlier
                    if name and referenced_stem(name) not in stems and earlier in stems
                    else name
                    for name, earlier in zip(names, map(_earlier_stem, names), strict=True)
                ]
                if found != names:
                    mended[key] = found[0] if isinstance(given, str) else found
            with suppress(OSError):
                if mended:
                    toml = TomlFile(path)
                    for key, value in mended.items():
                        toml.put(key, value)
                    write_files(library.folder, {f"characters/{stem}.toml": toml.as_bytes()})
