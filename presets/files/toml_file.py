"""A TOML file that is changed with its comments and its spelling kept."""

from pathlib import Path
from typing import Any

from tapster.native.settings import tidy_key


class TomlFile:
    """Finds a key however the file spells it."""

    def __init__(self, source: Path | bytes = b"") -> None:
        # Imported late, to keep it out of the server's memory.
        import tomlkit

        raw = source if isinstance(source, bytes) else source.read_bytes()
        self.table: Any = tomlkit.parse(raw.decode("utf-8-sig").replace("\r\n", "\n"))

    def spelling(self, name: str, table: Any = None) -> str:
        keys = self.table if table is None else table
        return next((key for key in keys if tidy_key(key) == name), name)

    def section(self, name: str) -> Any:
        return self.table.setdefault(self.spelling(name), {})

    def put(self, name: str, value: object, section: str = "") -> None:
        """None removes the key."""
        table = self.section(section) if section else self.table
        if value is None:
            table.pop(self.spelling(name, table), None)
        else:
            table[self.spelling(name, table)] = value

    def as_bytes(self) -> bytes:
        return str(self.table.as_string()).encode(errors="replace")
