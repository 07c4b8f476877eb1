"""Hands out the SillyTavern extension."""

import io
import shutil
import zipfile
from pathlib import Path

from tapster.native.errors import StartupError

_FILES = Path(__file__).with_name("tavern_extension")


def as_zip() -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for file in sorted(_FILES.iterdir()):
            archive.writestr(f"tapster/{file.name}", file.read_bytes())
    return packed.getvalue()


def install(folder: Path) -> Path:
    """`folder` is SillyTavern's own, its data folder, or one user's folder in that."""
    for user in (folder / "data/default-user", folder / "default-user", folder):
        if (user / "settings.json").is_file() and (user / "chats").is_dir():
            return shutil.copytree(_FILES, user / "extensions/tapster", dirs_exist_ok=True)
    raise StartupError(
        f"{folder} holds no SillyTavern user. Name SillyTavern's folder, once it has been started."
    )
