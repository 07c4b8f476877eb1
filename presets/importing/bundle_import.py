"""Stores the files of a zip that Tapster wrote. Nothing is written if one of them clashes."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tapster.presets.files import bundle, keepsakes, recycling, roster
from tapster.presets.files.cards import read_card
from tapster.presets.files.draft import remove_preset
from tapster.presets.files.keepsakes import CARD, FILE, PORTRAIT, PRESET, Keepsake, Returning
from tapster.presets.files.library import DEFAULT, SHIPPED, SIMPLE_PROXY, Library
from tapster.presets.files.roster import Profile
from tapster.presets.files.toml_file import TomlFile
from tapster.presets.files.writing import write_files
from tapster.presets.importing import differences
from tapster.presets.importing.outcome import AlreadyStored, Companions, Imported, OnClash
from tapster.presets.importing.placing import clashes, place
from tapster.presets.importing.preset_import import is_same_preset, read_preset, with_companions

_MOST_NAMED = 10


class BundleImport:
    """Under the library's lock."""

    def __init__(
        self,
        library: Library,
        read: Callable[[str], bytes],
        on_clash: OnClash,
        companions: Companions,
    ) -> None:
        self._library, self._read = library, read
        self._on_clash, self._companions = on_clash, companions
        self._contents = bundle.read_contents(read(bundle.CONTENTS))
        self.imported = Imported("")
        # How many of each kind were stored, and how many of any were here already.
        self.stored, self.present = Counter[str](), 0

    def run(self) -> None:
        self._check()
        for stem in self._contents.hidden:
            path = self._library.characters.paths().get(stem)
            if path and path.is_relative_to(SHIPPED):
                remove_preset(self._library, stem)
        for item in self._contents.items:
            if not item.id:
                self._store_file(item.loaded(self._read))
        returning = Returning(self._library)
        for item in self._contents.items:
            if item.id:
                self._store_character(item.loaded(self._read), returning)
        returning.write()

    def _check(self) -> None:
        everyone, lost = roster.everyone(self._library, looks_closely=True), []
        for kept in (item.loaded(self._read) for item in self._contents.items):
            if not kept.id:
                if clashes(self._library, kept.kind, kept.stem, kept.files[FILE]):
                    lost.append(f"{kept.stem} among the {kept.kind}")
                continue
            file = read_preset(kept.files[PRESET])
            if (present := everyone.get(kept.id)) and self._differs(present, kept):
                parts = differences.lost_with_preset(present, file)
                with suppress(KeyError, ValueError):
                    card = read_card(json.loads(kept.files[CARD]))
                    parts += differences.lost_with_card(present, card, kept.files.get(PORTRAIT))
                lost.append(f"your {present.name}" + f" ({', '.join(parts)})" * bool(parts))
        if lost and self._on_clash == OnClash.REFUSE:
            more = [f"and {len(lost) - _MOST_NAMED} more"] * (len(lost) > _MOST_NAMED)
            warning = differences.warning(lost[:_MOST_NAMED] + more)
            raise AlreadyStored(f"Some of what it holds is here in another version. {warning}")

    def _differs(self, present: Profile, kept: Keepsake) -> bool:
        """A character that is still as it was shipped has nothing to lose."""
        is_shipped = present.is_shipped and (present.card_path or SHIPPED).is_relative_to(SHIPPED)
        return not is_shipped and not self._is_stored(present, kept)

    def _is_stored(self, present: Profile, kept: Keepsake) -> bool:
        files, file = (
            keepsakes.of_character(self._library, present).files,
            read_preset(kept.files[PRESET]),
        )
        is_same = all(files.get(name) == kept.files.get(name) for name in (CARD, PORTRAIT))
        return is_same and present.name == kept.name and is_same_preset(present.file, file)

    def _store_file(self, kept: Keepsake) -> None:
        library, data, written = self._library, kept.files[FILE], Imported("")
        is_only_one = kept.kind == "characters" and kept.stem in (DEFAULT, SIMPLE_PROXY)
        keeps_both = self._on_clash == OnClash.KEEP_BOTH
        if is_only_one and keeps_both and clashes(library, kept.kind, kept.stem, data):
            self.imported.notes.append(f"Your own characters/{kept.stem}.toml was kept.")
            return
        stem, _ = place(library, kept.kind, kept.stem, data, self._on_clash, written)
        self._companions.stems[kept.kind, kept.stem] = stem
        self.imported.undo += written.undo
        if not written.files:
            self.present += 1
            return
        if kept.kind == "cards" and PORTRAIT in kept.files:
            written.files[f"cards/{stem}.png"] = kept.files[PORTRAIT]
        write_files(library.folder, written.files)
        self.stored["files" if kept.kind in ("characters", "cards") else kept.kind] += 1

    def _store_character(self, kept: Keepsake, returning: Returning) -> None:
        own_id, preset = kept.id, with_companions(kept.files[PRESET], self._companions)
        kept = replace(kept, files={**kept.files, PRESET: preset})
        present = returning.everyone.get(kept.id)
        if present and self._differs(present, kept) and self._on_clash == OnClash.KEEP_BOTH:
            kept = _as_another(kept)
            present = returning.everyone.get(kept.id)
        self._companions.characters[own_id] = self.imported.character = kept.id
        if present and (kept.id != own_id or self._is_stored(present, kept)):
            self.present += 1
            return
        if present and self._differs(present, kept):
            old = keepsakes.of_character(self._library, present)
            self.imported.undo.append(recycling.keep(self._library, old, "replaced"))
        returning.add(kept)
        self.stored["characters"] += 1


def _as_another(kept: Keepsake) -> Keepsake:
    """The same version gets the same id again, so that a second import adds no third."""
    digest = hashlib.sha256(kept.id.encode() + b"".join(kept.files.values())).hexdigest()
    identity, preset = f"{kept.stem}.{digest[:8]}", TomlFile(kept.files[PRESET])
    preset.put("id", identity)
    preset.put("name", kept.name)
    return replace(kept, id=identity, files={**kept.files, PRESET: preset.as_bytes()})
