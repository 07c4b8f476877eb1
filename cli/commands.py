"""The commands other than serving. They work beside a running server."""

import argparse
import json
import ssl
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from tapster.native.errors import RequestError, StartupError, TapsterError
from tapster.presets.files import roster
from tapster.presets.files.library import SHIPPED, Library
from tapster.presets.importing.outcome import OnClash
from tapster.presets.managing import exporting
from tapster.proxy.config import Config
from tapster.proxy.http.inspection import LAST_PROMPT_PATH
from tapster.webui import extension
from tapster.webui.chats.signing import opened_store
from tapster.webui.moving.backup import write_backup

# By the number of ways out of a clash.
_REMEDIES = {
    1: "Add --keep-both to import it again.",
    2: "Add --force to replace it, --keep-both, or --name NAME.",
}


def import_files(config: Config, options: argparse.Namespace) -> int:
    # Imported here, to keep Pillow out of the server's memory.
    from tapster.webui.moving.arrivals import Wishes, import_all
    from tapster.webui.moving.trees import of_file

    library = Library(config.data_dir)
    on_clash = OnClash.REPLACE if options.force else OnClash.REFUSE
    wishes = Wishes(OnClash.KEEP_BOTH if options.keep_both else on_clash, options.name)
    sources = [(str(p), p if p.is_dir() else of_file(p)) for p in options.files]
    try:
        with opened_store(library) as store:
            reports = import_all(sources, library, store, wishes)
    except TapsterError as error:
        raise StartupError(str(error)) from error
    for report in reports:
        stored = [f"Stored as {', '.join(report.places)}"] * bool(report.places)
        text = "\n  ".join([f"{report.file_name}: {report.text}", *stored, *report.details])
        if report.choices:
            print(f"tapster: {text} {_REMEDIES[len(report.choices)]}", file=sys.stderr)
        elif report.failed:
            print(f"tapster: {text}", file=sys.stderr)
        else:
            print(text)
    return int(any(report.failed or report.choices for report in reports))


def back_up(config: Config, options: argparse.Namespace) -> int:
    library, target = Library(config.data_dir), options.file
    if not config.data_dir.is_dir():
        raise StartupError(f"There is no data folder at {config.data_dir}.")
    try:
        with opened_store(library) as store, target.open("xb") as file:
            try:
                # It holds the chats, which only their owner can read.
                with suppress(OSError):
                    target.chmod(0o600)
                write_backup(file, library, store)
            except BaseException:
                file.close()
                target.unlink()
                raise
    except (OSError, TapsterError) as error:
        raise StartupError(f"{target} was not written. {error}") from error
    print(f"Wrote {target}. To restore it, import it.")
    return 0


def list_files(config: Config, _: argparse.Namespace) -> int:
    library = Library(config.data_dir)
    problems = {(file.kind, file.stem): file.reason for file in roster.broken_files(library)}
    print(f"Data folder: {config.data_dir}")
    for kind, file_set in library.file_sets.items():
        print(f"\n{kind}")
        for stem, path in sorted(file_set.paths().items()):
            origin = " (shipped)" if path.is_relative_to(SHIPPED) else ""
            problem = problems.get((kind, stem))
            print(f"  {stem}{origin}{f'  UNUSABLE: {problem}' if problem else ''}")
    return 0


def export_card(config: Config, options: argparse.Namespace) -> int:
    target: Path = options.file
    suffix = target.suffix.lower().removeprefix(".")
    form = suffix if suffix in exporting.MEDIA_TYPES else "json"
    try:
        export = exporting.export_named(Library(config.data_dir), options.card, form)
        with target.open("xb") as file:
            file.write(export.data)
    except (OSError, RequestError) as error:
        raise StartupError(f"{target} was not written. {error}") from error
    for note in export.notes:
        print(note)
    return 0


def show_last_prompt(config: Config, _: argparse.Namespace) -> int:
    host = "[::1]" if ":" in config.host else "127.0.0.1"
    url = f"{'https' if config.ssl_cert_file else 'http'}://{host}:{config.port}{LAST_PROMPT_PATH}"
    # The certificate is made out to the name by which other machines know this one.
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    request = urllib.request.Request(url, headers={"X-API-Key": next(iter(config.keys), "")})
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=30) as answer:
            print(json.load(answer)["prompt"], end="")
    except urllib.error.HTTPError as error:
        raise StartupError(
            f"{url} answered: {error.read().decode(errors='replace')[:300]}"
        ) from error
    except OSError as error:
        raise StartupError(f"No Tapster answers at {url}: {error}. Check --port.") from error
    return 0


def install_extension(_: Config, options: argparse.Namespace) -> int:
    try:
        print(f"Installed in {extension.install(options.folder)}. Now reload SillyTavern's page.")
    except OSError as error:
        raise StartupError(f"The extension was not installed: {error}.") from error
    return 0
