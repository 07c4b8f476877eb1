"""The commands other than serving. They work beside a running server."""

import argparse
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

from tapster.native.errors import StartupError
from tapster.presets.files.errors import BadFile
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.files.names import file_stem
from tapster.presets.files.schema import nearest
from tapster.proxy.config import Config
from tapster.proxy.http.inspection import LAST_PROMPT_PATH


def import_files(config: Config, options: argparse.Namespace) -> int:
    # Imported here, to keep Pillow out of the server's memory.
    from tapster.presets.importing.importer import import_file

    library, failed = Library(config.data_dir), False
    for path in options.files:
        try:
            imported = import_file(path, library, name=options.name, replace=options.force)
        except BadFile as error:
            print(f"tapster: {error}", file=sys.stderr)
            failed = True
            continue
        print(f"{path}: {imported.what}, stored as {', '.join(imported.files)}")
        if imported.no_effect:
            print(f"  No effect here: {', '.join(map(repr, imported.no_effect))}")
    return 1 if failed else 0


def list_files(config: Config, _: argparse.Namespace) -> int:
    library = Library(config.data_dir)
    print(f"Data folder: {config.data_dir}")
    for kind, file_set in library.file_sets.items():
        print(f"\n{kind}")
        for stem, path in sorted(file_set.paths().items()):
            problem = file_set.problem(path)
            if kind == "characters" and not problem:
                try:
                    library.preset([stem])
                except BadFile as error:
                    problem = str(error)
            origin = " (shipped)" if path.is_relative_to(SHIPPED) else ""
            print(f"  {stem}{origin}{f'  UNUSABLE: {problem}' if problem else ''}")
    return 0


def export_card(config: Config, options: argparse.Namespace) -> int:
    from tapster.presets.importing.containers import png_card

    paths, stem = Library(config.data_dir).cards.paths(), file_stem(options.card)
    if stem not in paths:
        raise StartupError(f"There is no card {options.card!r}.{nearest(stem, paths)}")
    target: Path = options.file
    try:
        data, portrait = paths[stem].read_bytes(), paths[stem].with_suffix(".png")
        if target.suffix.lower() == ".png":
            data = png_card(json.loads(data), portrait.read_bytes() if portrait.exists() else None)
        with target.open("xb") as file:
            file.write(data)
    except (OSError, ValueError) as error:
        raise StartupError(f"{target} was not written: {error}") from error
    return 0


def show_last_prompt(config: Config, _: argparse.Namespace) -> int:
    url = f"http://{'[::1]' if ':' in config.host else '127.0.0.1'}:{config.port}{LAST_PROMPT_PATH}"
    request = urllib.request.Request(url, headers={"X-API-Key": next(iter(config.keys), "")})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=30
        ) as answer:
            print(json.load(answer)["prompt"], end="")
    except urllib.error.HTTPError as error:
        raise StartupError(
            f"{url} answered: {error.read().decode(errors='replace')[:300]}"
        ) from error
    except OSError as error:
        raise StartupError(f"No Tapster answers at {url}: {error}. Check --port.") from error
    return 0
