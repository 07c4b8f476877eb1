"""Which file is which character. A file that states no id gets one here, and is not rewritten."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from tapster.native.replacing import move_into_place

FILE_NAME = "identities.json"
# For each stem, the id that its file stated, which may be empty, and the one that it has.
_Held = dict[str, tuple[str, str]]
_HELD = TypeAdapter(_Held)


def new_id(stem: str) -> str:
    return f"{stem}.{secrets.token_hex(4)}"


class Identities:
    def __init__(self, folder: Path) -> None:
        self._file = folder / FILE_NAME
        # It stands in where the file cannot be written.
        self._held: _Held | None = None

    @property
    def are_recorded(self) -> bool:
        with suppress(OSError, ValueError):
            self._held = _HELD.validate_json(self._file.read_bytes())
        return self._held is not None

    def _read(self) -> _Held:
        return dict(self._held or {}) if self.are_recorded else {}

    def of(self, stated: Mapping[str, str], first_ids: Mapping[str, str]) -> dict[str, str]:
        """By stem. A file that repeats another's id is a copy, and gets one of its own."""
        held, ids, taken = self._read(), dict[str, str](), set[str]()
        keepers = {s: held[s][1] for s in stated if s in held and held[s][0] == stated[s]}
        # Of two new files, the one that the id was made for comes first.
        claimants = sorted(stated, key=lambda stem: stated[stem].partition(".")[0] != stem)
        for wishes in (keepers, {stem: stated[stem] for stem in claimants}, first_ids):
            for stem, wish in wishes.items():
                if wish and stem in stated and stem not in ids and wish not in taken:
                    ids[stem] = wish
                    taken.add(wish)
        ids |= {stem: new_id(stem) for stem in stated if stem not in ids}
        # An editor may take a file away for a moment, so its entry stays.
        self._write(held | {stem: (stated[stem], ids[stem]) for stem in stated})
        return ids

    def assign(self, ids: Mapping[str, tuple[str, str]]) -> None:
        self._write(self._read() | dict(ids))

    def release(self, stem: str) -> None:
        """A later file of this name is another character."""
        self._write({other: ids for other, ids in self._read().items() if other != stem})

    def _write(self, held: _Held) -> None:
        if held != self._held or not self._file.exists():
            self._held = held
            partial = self._file.with_name(f".identities-{secrets.token_hex(4)}")
            with suppress(OSError):
                partial.write_text(json.dumps(held, ensure_ascii=False), "utf-8")
                move_into_place(partial, self._file)
            with suppress(OSError):
                partial.unlink()
