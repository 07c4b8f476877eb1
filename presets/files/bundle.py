"""The folder in a zip in which Tapster's own files travel unchanged. A backup has them all."""

import zipfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from tapster.presets.files.keepsakes import CARD, FILE, PORTRAIT, PRESET, Keepsake
from tapster.presets.files.names import file_stem

CONTENTS = "tapster/contents.json"
_FORMAT = 1


class Item(BaseModel):
    kind: Literal["characters", "cards", "lorebooks", "samplers", "formats"]
    stem: str
    name: str
    id: str
    card_stem: str
    files: list[str]

    def place(self, file: str) -> str:
        return f"tapster/{self.kind}/{self.stem}/{file}"

    def loaded(self, read: Callable[[str], bytes]) -> Keepsake:
        """Its stems come from outside, so they are made safe again."""
        wanted = (PRESET if self.id else FILE, *(f for f in (CARD, PORTRAIT) if f in self.files))
        files = {name: read(self.place(name)) for name in wanted}
        kept = Keepsake(self.kind, file_stem(self.stem), self.name, files, self.id)
        return replace(kept, card_stem=self.card_stem and file_stem(self.card_stem))


class Contents(BaseModel):
    format: int = _FORMAT
    items: list[Item] = []
    # The shipped characters that had been deleted or renamed.
    hidden: list[str] = []


def write(archive: zipfile.ZipFile, every: Iterable[Keepsake], hidden: list[str]) -> None:
    contents = Contents(hidden=hidden)
    for kept in every:
        contents.items.append(item := Item.model_validate(vars(kept) | {"files": [*kept.files]}))
        for name, data in kept.files.items():
            stored = zipfile.ZIP_STORED if name == PORTRAIT else None
            archive.writestr(item.place(name), data, stored)
    archive.writestr(CONTENTS, contents.model_dump_json(indent=2))


def read_contents(raw: bytes) -> Contents:
    contents = Contents.model_validate_json(raw)
    if contents.format > _FORMAT:
        raise ValueError("it was written by a newer Tapster. Update this one")
    return contents
