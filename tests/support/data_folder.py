"""A data folder with its chats, used without a server."""

import io
import json
from dataclasses import replace

from PIL import Image

from tapster.presets.files import roster
from tapster.presets.files.library import Library
from tapster.presets.files.names import referenced_stem
from tapster.presets.importing.outcome import OnClash
from tapster.webui.chats.cast import Cast
from tapster.webui.chats.database import Database
from tapster.webui.chats.store import ChatStore
from tapster.webui.moving.arrivals import Wishes, import_all
from tapster.webui.moving.backup import write_backup
from tapster.webui.moving.trees import Entry


def picture(colour, form="PNG"):
    Image.new("RGB", (24, 30), colour).save(file := io.BytesIO(), form)
    return file.getvalue()


class DataFolder:
    def __init__(self, path):
        self.path, self.library, self.store = path, Library(path), ChatStore(Database(path))

    def write(self, place, content):
        (path := self.path / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_as_bytes(content))
        return path

    def take(self, files, on_clash=OnClash.REFUSE):
        entries = {name: _as_bytes(content) for name, content in files.items()}
        sources = [(n, Entry(lambda raw=raw: io.BytesIO(raw))) for n, raw in entries.items()]
        return import_all(sources, self.library, self.store, Wishes(on_clash))

    @property
    def people(self):
        return {p.stem: p for p in roster.everyone(self.library).values() if not p.is_shipped}

    def cast(self, chat):
        return Cast.of(self.store.chat(chat.id), self.store, self.library)

    def backup(self):
        write_backup(file := io.BytesIO(), self.library, self.store)
        return file.getvalue()

    def character(self, identity):
        """All that it does and shows."""
        profile = roster.require(self.library, identity)
        preset = self.library.preset([profile.stem])
        own = preset.character.model_dump(
            exclude={"id", "name", "card", "former_names", "lorebooks"}
        )
        books = list(map(referenced_stem, preset.character.lorebooks))
        lore = [entry.model_dump(exclude={"uid"}) for entry in preset.lore]
        portrait = profile.portrait and Image.open(profile.portrait).tobytes()
        return (
            profile.name,
            preset.card,
            own,
            books,
            lore,
            preset.overrides,
            preset.format,
            portrait,
        )

    def chat(self, chat):
        lines = (self.store.pictures.loaded(chat.id, x) for x in self.store.lines.forwards(chat.id))
        said = [
            (x.role, x.speaker, x.character, x.swipes, x.chosen, x.is_hidden, x.pictures)
            for x in lines
        ]
        own = replace(
            self.store.chat(chat.id), id="", updated=0, origin="", imported={}, greeted=""
        )
        return own, said


def _as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()
