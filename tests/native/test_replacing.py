"""Windows refuses to replace a file that is open. Its refusal is imitated here."""

import itertools
import os
from contextlib import nullcontext

import pytest

from tapster.native import replacing
from tapster.presets.files.writing import write_files


@pytest.mark.parametrize(("refusals", "kept"), [(3, b"new"), (99, b"old")])
def test_a_preset_that_is_briefly_open_is_still_saved_and_never_lost(
    tmp_path, monkeypatch, refusals, kept
):
    write_files(tmp_path, {"cards/a.png": b"old"})
    tries, replace = itertools.count(1), os.replace

    def as_on_windows(source, target):
        if next(tries) <= refusals:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(replacing, "_PAUSES", (0,) * 5)

    with nullcontext() if kept == b"new" else pytest.raises(PermissionError):
        write_files(tmp_path, {"cards/a.png": b"new"})

    assert [file.read_bytes() for file in (tmp_path / "cards").iterdir()] == [kept]
