"""One file at a time, without the chats."""

import io
from pathlib import Path

from tapster.presets.importing.importer import Importer
from tapster.presets.importing.outcome import OnClash


def import_bytes(raw, file_name, library, *, name="", replace=False, keep_both=False):
    on_clash = OnClash.KEEP_BOTH if keep_both else OnClash.REPLACE if replace else OnClash.REFUSE
    with Importer(library, on_clash) as importer:
        return importer.take(io.BytesIO(raw), Path(file_name), name)


def import_file(path, library, **options):
    return import_bytes(path.read_bytes(), path, library, **options)
