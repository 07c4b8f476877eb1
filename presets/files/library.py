"""The data folder over the shipped files, and a character with everything that it names."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from tapster.native.warn_once import warn_once
from tapster.presets.files.cards import Card, read_card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import FileSet, stem_among
from tapster.presets.files.identities import Identities
from tapster.presets.files.lorebooks import LoreEntry, read_lorebook
from tapster.presets.files.names import referenced_stem
from tapster.presets.files.schema import INSTRUCT, Character, Format, nearest, read_sampling
from tapster.presets.settings.forms import Json

SHIPPED = Path(__file__).parents[1] / "shipped"
# Files in characters/ that are nobody: one lies under every request, one under simple-proxy's.
DEFAULT, SIMPLE_PROXY = "default", "simple-proxy"

Item = TypeVar("Item")
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Preset:
    label: str
    character: Character
    card: Card | None
    lore: tuple[LoreEntry, ...]
    format: Format | None
    # By the names in `RequestSettings`. These win over a request's values, and those fill its gaps.
    overrides: Json
    defaults: Json

    @property
    def turn_format(self) -> Format | None:
        """The format, if it takes the place of the model's template."""
        return self.format if self.format and self.format.part == INSTRUCT else None


class Library:
    def __init__(self, folder: Path) -> None:
        def folders(kind: str) -> list[Path]:
            return [SHIPPED / kind, folder / kind]

        self.folder = folder
        self.characters = FileSet(folders("characters"), ".toml", Character.model_validate)
        self.samplers = FileSet(folders("samplers"), ".toml", read_sampling)
        self.formats = FileSet(folders("formats"), ".toml", Format.model_validate)
        self.cards = FileSet(folders("cards"), ".json", read_card)
        self.lorebooks = FileSet(folders("lorebooks"), ".json", read_lorebook)
        # Held from reading a file to writing it again.
        self.lock = threading.RLock()
        self.identities = Identities(folder)
        self._listed: Mapping[str, Path] = {}
        # What has been worked out from the files, with the versions that it was made from.
        self.derived: dict[str, tuple[tuple[int, ...], Any]] = {}
        self._last_good: dict[tuple[str, ...], Preset] = {}

    @property
    def file_sets(self) -> dict[str, FileSet[Any]]:
        kinds = ("characters", "cards", "lorebooks", "samplers", "formats")
        return {kind: getattr(self, kind) for kind in kinds}

    def forget(self, stem: str) -> None:
        """Of a character's file that has gone. A later one of its name inherits nothing."""
        self.identities.release(stem)
        self._last_good = {
            key: preset for key, preset in self._last_good.items() if stem not in key
        }
        self.characters.paths(), self.cards.paths()

    def selectable_characters(self) -> dict[str, Character]:
        """The characters that can be chosen, by their files' stems."""
        self.characters.sweep()
        stems = (stem for stem in self.characters.paths() if stem not in (DEFAULT, SIMPLE_PROXY))
        return {stem: file for stem in stems if (file := self.characters.as_swept(stem))}

    def card_path(self, character: Character) -> Path | None:
        paths = self.cards.paths()
        return paths.get(stem_among(paths, character.card) or "")

    def preset(self, stems: Sequence[str]) -> Preset | None:
        """The files that exist among these, each laid over the one before."""
        paths = self.characters.paths()
        layers = {stem: paths[stem] for stem in stems if stem in paths}
        key = tuple(layers)
        if paths is not self._listed:
            self._last_good = {k: p for k, p in [*self._last_good.items()] if paths.keys() >= {*k}}
            self._listed = paths
        if not layers:
            return None
        try:
            self._last_good[key] = preset = self._resolve(layers)
        except BadFile as error:
            if key not in self._last_good:
                raise
            warn_once(f"{error} The last good version keeps serving.")
            return self._last_good[key]
        return preset

    def unmet_need(self, stem: str) -> str | None:
        """Why a character's file cannot be used although it is well-formed."""
        file = self.characters.as_swept(stem)
        # Most of a large library names only a card, and resolving them all would hold up the page.
        is_plain = file and not (file.sampler or file.format or file.lorebooks)
        if file and is_plain and self.cards.as_swept(referenced_stem(file.card)):
            return None
        try:
            self._resolve({stem: self.characters.paths()[stem]})
        except BadFile as error:
            return error.cause if error.path.parent.name == "characters" else str(error)
        return None

    def _resolve(self, layers: dict[str, Path]) -> Preset:
        files = {path: self.characters.read(path) for path in layers.values()}
        overrides: Json = {}
        defaults: Json = {}
        card = None
        formats: list[Format] = []
        books: dict[str, tuple[LoreEntry, ...]] = {}
        for path, file in files.items():
            sampler = _named(self.samplers, path, "sampler", file.sampler) if file.sampler else {}
            adapters = {"lora": file.lora} if "lora" in file.model_fields_set else {}
            winning = sampler | file.sampling | adapters
            # A value that is marked as a default stops winning, wherever it was set before.
            overrides = {
                k: v
                for k, v in (overrides | winning).items()
                if k not in file.defaults or k in file.sampling
            }
            defaults |= file.defaults
            card = _named(self.cards, path, "card", file.card) if file.card else card
            formats = [
                _named(self.formats, path, "format", name) for name in file.format
            ] or formats
            for name in file.lorebooks:
                books[referenced_stem(name)] = _named(self.lorebooks, path, "lorebooks", name)
        return Preset(
            label=" + ".join(layers),
            character=_layered(list(files.values())),
            card=card,
            lore=tuple(chain(*books.values())),
            format=_layered(formats) if formats else None,
            overrides=overrides,
            defaults=defaults,
        )


def _named(file_set: FileSet[Item], asker: Path, key: str, name: str) -> Item:
    paths = file_set.paths()
    if not (stem := stem_among(paths, name)):
        raise BadFile(asker, f"{key}: there is no {name!r}.{nearest(referenced_stem(name), paths)}")
    return file_set.read(paths[stem])


def _layered(layers: Sequence[Model]) -> Model:
    merged, *later = layers
    for layer in later:
        given = {name: getattr(layer, name) for name in layer.model_fields_set}
        for name, value in given.items():
            if isinstance(value, BaseModel):
                given[name] = _layered([getattr(merged, name), value])
            elif name == "stop":
                given[name] = (*getattr(merged, name), *value)
        merged = merged.model_copy(update=given)
    return merged
