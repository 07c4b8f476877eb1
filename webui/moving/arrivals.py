"""Files that arrive together. Each is stored after those that it may name."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tapster.native.errors import RequestError
from tapster.presets.files import bundle
from tapster.presets.files.errors import BadFile
from tapster.presets.files.file_set import explain
from tapster.presets.files.library import Library
from tapster.presets.importing.bundle_import import BundleImport
from tapster.presets.importing.containers import ZIP_ERRORS, is_card_archive
from tapster.presets.importing.importer import Importer
from tapster.presets.importing.outcome import AlreadyStored, IsAChat, IsPersonas, OnClash
from tapster.presets.importing.parts import is_character_preset, is_part
from tapster.webui.chats.database import FILE_NAME
from tapster.webui.chats.importing import Arrival, ChatIsStored, import_chat
from tapster.webui.chats.persona_file import PERSONAS_PLACE, merge_personas, read_personas
from tapster.webui.chats.store import ChatStore
from tapster.webui.moving import backup, tavern_folder, trees
from tapster.webui.moving.reports import Report, Tally
from tapster.webui.moving.trees import Entry, Tree

_PARTS, _PRESETS, _CARDS, _CHATS = range(4)


@dataclass(frozen=True)
class Wishes:
    on_clash: OnClash = OnClash.REFUSE
    # The name to store a file under.
    name: str = ""
    # The id of the character whose chats they are.
    host: str = ""


def import_all(
    sources: Sequence[tuple[str, Entry | Path]], library: Library, store: ChatStore, wishes: Wishes
) -> list[Report]:
    """Each source is a named file, or a folder."""
    with Importer(library, wishes.on_clash) as importer:
        return _Batch(importer, store, wishes).run(sources, is_inner=False)


def _turn(name: str, source: Entry | Path) -> int:
    suffix = PurePosixPath(name).suffix.lower()
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(source, Entry) and suffix == ".toml":
            return _PRESETS if is_character_preset(source.read()) else _PARTS
        if isinstance(source, Entry) and suffix == ".json" and is_part(source.read()):
            return _PARTS
    return _CHATS if suffix == ".jsonl" else _CARDS


@contextmanager
def _reporting(report: Report) -> Iterator[None]:
    try:
        yield
    except ChatIsStored as error:
        report.text, report.chat, report.choices = str(error), error.chat.id, ("keep_both",)
    except AlreadyStored as error:
        report.text, report.choices = str(error), ("keep_both", "replace")
    except (OSError, ValueError, RecursionError, RequestError, *ZIP_ERRORS) as error:
        report.text = error.cause if isinstance(error, BadFile) else explain(error)
        report.failed = True


class _Batch:
    def __init__(self, importer: Importer, store: ChatStore, wishes: Wishes) -> None:
        self._importer, self._store, self._wishes = importer, store, wishes
        self._library, self._companions = importer.library, importer.companions

    def run(self, sources: Sequence[tuple[str, Entry | Path]], *, is_inner: bool) -> list[Report]:
        reports = [Report(name, "") for name, _ in sources]
        inner: list[Report] = []
        for number in sorted(range(len(sources)), key=lambda number: _turn(*sources[number])):
            report, (_, source) = reports[number], sources[number]
            with _reporting(report):
                if isinstance(source, Path):
                    inner += self._tree(report, trees.of_folder(source))
                elif is_inner or (found := self._archive(report, source)) is None:
                    self._file(report, source)
                else:
                    inner += found
        return [report for report in reports if report.text] + inner

    def _archive(self, report: Report, entry: Entry) -> list[Report] | None:
        """None if it is no zip, or one that is a card."""
        with entry.open() as file:
            if not zipfile.is_zipfile(file):
                return None
            with zipfile.ZipFile(file) as archive:
                if is_card_archive(archive.namelist()):
                    return None
                return self._tree(report, trees.of_zip(archive))

    def _tree(self, report: Report, tree: Tree) -> list[Report]:
        """Gives the reports of its files, if it is nothing but a heap of them."""
        self._importer.finish()
        if root := next((place for place in tree if place.endswith(bundle.CONTENTS)), None):
            self._bundle(report, trees.below(tree, root.removesuffix(bundle.CONTENTS).rstrip("/")))
        elif folder := tavern_folder.user_folder(tree):
            with Importer(self._library, OnClash.KEEP_BOTH) as importer:
                (moving := tavern_folder.TavernImport(folder, importer, self._store)).run()
            report.text = moving.tally.summary("SillyTavern's folder")
            report.details = moving.tally.details
        elif FILE_NAME in tree:
            raise ValueError(
                "it is a data folder of Tapster's. Make a backup of it with "
                "`tapster backup FILE --data-dir FOLDER`, and import that"
            )
        elif not tree:
            raise ValueError("it is empty")
        else:
            reports = self.run(sorted(tree.items(), key=lambda item: item[0]), is_inner=True)
            for inner in reports:
                inner.text, inner.file_name = f"{inner.file_name}: {inner.text}", report.file_name
            return reports
        return []

    def _bundle(self, report: Report, tree: Tree) -> None:
        def read(place: str) -> bytes:
            if place not in tree:
                raise ValueError(f"it lacks {place}")
            return tree[place].read()

        files = BundleImport(self._library, read, self._wishes.on_clash, self._companions)
        files.run()
        tally, what = Tally(files.stored, files.present, files.imported.notes), "a character's zip"
        report.undo, report.character = files.imported.undo, files.imported.character
        if PERSONAS_PLACE in tree:
            tally.stored["personas"] = self._personas(read(PERSONAS_PLACE))
        for name, entry in trees.below(tree, "group chats").items():
            what, report.character = "a group's zip", ""
            try:
                arrival = Arrival(name, entry.read())
                report.chat = import_chat(self._store, self._library, arrival, self._companions)[
                    0
                ].id
                tally.stored["chats"] += 1
            except ChatIsStored as error:
                report.chat, tally.present = error.chat.id, tally.present + 1
        if backup.CHATS_PLACE in tree:
            what, report.character = "a backup", ""
            with tree[backup.CHATS_PLACE].open() as file:
                backup.restore_chats(file, self._store, self._companions, tally)
        report.text, report.details = tally.summary(what), tally.details

    def _personas(self, raw: bytes) -> int:
        if not isinstance(document := json.loads(raw), dict):
            raise ValueError("its personas are damaged")
        personas = read_personas(document)
        ids, added = merge_personas(self._store.personas, personas.values())
        self._companions.personas |= ids | {a: ids[p.id] for a, p in personas.items()}
        return added

    def _file(self, report: Report, entry: Entry) -> None:
        path = Path(PurePosixPath(report.file_name.replace("\\", "/")).name)
        try:
            imported = self._importer.take(entry.as_file(), path, self._wishes.name)
        except IsPersonas:
            tally = Tally()
            tally.stored["personas"] = self._personas(entry.read())
            report.text = tally.summary("a list of personas")
        except IsAChat:
            self._importer.finish()
            chat, report.text = import_chat(
                self._store,
                self._library,
                Arrival(path.name, entry.read(), self._wishes.host),
                self._companions,
                may_repeat=self._wishes.on_clash == OnClash.KEEP_BOTH,
            )
            report.chat = chat.id
        else:
            report.text, report.character = imported.report, imported.character
            report.undo, report.places = imported.undo, list(imported.files)
