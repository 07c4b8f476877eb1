"""Lists, renames, copies, edits and deletes lorebooks, sampler presets and formats."""

import tomllib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tapster.presets.files import keepsakes, recycling, roster
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import stem_among
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import Format, read_sampling
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.writing import changing, free_stem, write_files
from tapster.presets.managing.versions import Stale, digest

# The key under which a character's file names each kind.
_KEYS = {"lorebooks": "lorebooks", "samplers": "sampler", "formats": "format"}


@dataclass(frozen=True)
class Stored:
    kind: str
    stem: str
    is_shipped: bool
    # Characters' names.
    used_by: tuple[str, ...]
    problem: str | None


def listing(library: Library, kind: str) -> list[Stored]:
    with changing(library, "The files cannot be listed"):
        paths, uses = _paths(library, kind), _uses(library, kind)
        names = {profile.stem: profile.name for profile in roster.everyone(library).values()}
        users = defaultdict[str, list[str]](list)
        for user, used in uses.items():
            for stem in dict.fromkeys(used):
                users[stem].append(names.get(user, user))
        return [
            Stored(
                kind,
                stem,
                path.is_relative_to(SHIPPED),
                tuple(users[stem]),
                library.file_sets[kind].problem(path),
            )
            for stem, path in sorted(paths.items())
        ]


def path_of(library: Library, kind: str, stem: str) -> Path:
    if path := _paths(library, kind).get(stem):
        return path
    raise ValueError(f"there is no {stem[:100]!r} among the {kind}")


def _paths(library: Library, kind: str) -> Mapping[str, Path]:
    if kind not in _KEYS:
        raise ValueError(f"{kind[:100]!r} is no kind of file")
    return library.file_sets[kind].paths()


def _uses(library: Library, kind: str) -> dict[str, list[str]]:
    """The files of this kind that each file in characters/ names."""
    stems, uses = _paths(library, kind), {}
    for user, path in library.characters.paths().items():
        with suppress(BadFile):
            given = getattr(library.characters.read(path), _KEYS[kind])
            names = filter(None, [given] if isinstance(given, str) else given)
            uses[user] = [stem_among(stems, name) or name for name in names]
    return uses


def _own_path(library: Library, kind: str, stem: str) -> Path:
    if (path := path_of(library, kind, stem)).is_relative_to(SHIPPED):
        raise ValueError("it comes with Tapster. Duplicate it to get one of your own")
    return path


def _pointed_elsewhere(library: Library, kind: str, stem: str, new: str) -> dict[str, bytes]:
    """The files of the characters that name `stem`, as they are with `new` or nothing there."""
    files = {}
    for user, used in _uses(library, kind).items():
        if stem in used:
            file = TomlFile(library.characters.paths()[user])
            names = list(filter(None, (new if name == stem else name for name in used)))
            file.put(_KEYS[kind], ("".join(names) if kind == "samplers" else names) or None)
            files[f"characters/{user}.toml"] = file.as_bytes()
    return files


def rename(library: Library, kind: str, stem: str, name: str) -> str:
    """Returns the new stem. The characters that use the file follow it."""
    with changing(library, "It was not renamed"):
        path, new = _own_path(library, kind, stem), file_stem(name)
        if not name.strip():
            raise ValueError("it needs a name")
        if new != stem:
            if new in _paths(library, kind):
                raise ValueError(f"the name {name!r} is taken")
            files = {f"{kind}/{new}{path.suffix.lower()}": path.read_bytes()}
            write_files(library.folder, files | _pointed_elsewhere(library, kind, stem, new))
            path.unlink()
        return new


def duplicate(library: Library, kind: str, stem: str) -> str:
    with changing(library, "It was not copied"):
        path, new = path_of(library, kind, stem), free_stem(stem, _paths(library, kind))
        write_files(library.folder, {f"{kind}/{new}{path.suffix.lower()}": path.read_bytes()})
        return new


def attach(library: Library, kind: str, stem: str, users: list[str]) -> None:
    """To those of these characters' files that still exist, and have chosen no other sampler."""
    files, uses = {}, _uses(library, kind)
    for user in users:
        if user in uses and stem not in uses[user] and not (kind == "samplers" and uses[user]):
            file = TomlFile(library.characters.paths()[user])
            file.put(_KEYS[kind], stem if kind == "samplers" else [*uses[user], stem])
            files[f"characters/{user}.toml"] = file.as_bytes()
    write_files(library.folder, files)


def delete(library: Library, kind: str, stem: str, chats: tuple[str, ...] = ()) -> str:
    """Characters stop naming it, unless it only hid a shipped one. Gives the id to undo it by."""
    with changing(library, "It was not deleted"):
        path = _own_path(library, kind, stem)
        ids = {profile.stem: profile.id for profile in roster.everyone(library).values()}
        users = tuple(ids.get(s, s) for s, used in _uses(library, kind).items() if stem in used)
        kept = replace(keepsakes.of_file(library, kind, stem), users=users, chats=chats)
        undo_id = recycling.keep(library, kept, "deleted")
        if not (SHIPPED / kind / f"{stem}{path.suffix.lower()}").exists():
            write_files(library.folder, _pointed_elsewhere(library, kind, stem, ""))
        path.unlink()
        return undo_id


def read_text(library: Library, kind: str, stem: str) -> tuple[str, str]:
    """A sampler preset's or a format's TOML, and its version."""
    with changing(library, "It cannot be shown"):
        text = path_of(library, kind, stem).read_text("utf-8-sig")
        return text, digest(text)


def save_text(library: Library, kind: str, stem: str, text: str, version: str) -> None:
    """A shipped file is hidden by the new one. Raises `Stale`."""
    with changing(library, "It was not saved"):
        if kind == "lorebooks":
            raise ValueError("a lorebook is edited by its entries")
        text = text.replace("\r\n", "\n").rstrip() + "\n"
        (read_sampling if kind == "samplers" else Format.model_validate)(tomllib.loads(text))
        if (current := read_text(library, kind, stem)[1]) not in (version, digest(text)):
            raise Stale("the file", current)
        write_files(library.folder, {f"{kind}/{stem}.toml": text.encode(errors="replace")})
