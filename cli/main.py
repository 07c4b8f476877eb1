"""The `tapster` command."""

import argparse
import asyncio
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tapster.cli import commands
from tapster.cli.check import check
from tapster.cli.clearing import clear_cache
from tapster.cli.flags import read_flags
from tapster.cli.log_file import LINE
from tapster.cli.server import serve
from tapster.cli.starting import plan_start
from tapster.native.errors import StartupError
from tapster.proxy import progress
from tapster.proxy.config import Config, load_config
from tapster.proxy.models.finding import is_downloading
from tapster.proxy.models.local import LocalSource
from tapster.proxy.remembered import Remembered
from tapster.proxy.serving.problems import Problems

_INTERRUPTED = 130
_COMMANDS = {
    "import": (
        commands.import_files,
        "Store cards, chats, presets, a backup or SillyTavern's folder.",
    ),
    "backup": (commands.back_up, "Write all characters, chats and presets into one zip."),
    "list": (commands.list_files, "Show what is stored, and what is wrong with any of it."),
    "export": (
        commands.export_card,
        "Write a character or lorebook as .json, .png, .charx or .zip.",
    ),
    "last-prompt": (commands.show_last_prompt, "Print a running server's last prompt."),
    "install-extension": (commands.install_extension, "Add Tapster's extension to SillyTavern."),
}


def _command_parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"tapster {name}", description=_COMMANDS[name][1], allow_abbrev=False
    )
    parser.add_argument("--config", type=Path, metavar="FILE")
    for flag in ("--port", "--api-key") if name == "last-prompt" else ("--data-dir",):
        parser.add_argument(flag, default=argparse.SUPPRESS)
    if name == "import":
        parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
        parser.add_argument("--name", default="", help="store it under this name")
        parser.add_argument(
            "--force", action="store_true", help="replace a stored file that differs"
        )
        parser.add_argument(
            "--keep-both", action="store_true", help="store it beside a file that differs"
        )
    elif name == "export":
        parser.add_argument("card", metavar="NAME")
        parser.add_argument("file", type=Path, metavar="FILE")
    elif name == "backup":
        parser.add_argument("file", type=Path, metavar="FILE")
    elif name == "install-extension":
        parser.add_argument("folder", type=Path, metavar="FOLDER", help="SillyTavern's folder")
    return parser


def _run_command(name: str, arguments: Sequence[str]) -> int:
    options = _command_parser(name).parse_args(arguments)
    flags = {key: value for key, value in vars(options).items() if key in Config.model_fields}
    # The commands print what is wrong themselves.
    logging.getLogger("tapster").addHandler(logging.NullHandler())
    return _COMMANDS[name][0](load_config(options.config, flags), options)


def _with_remembered_model(config: Config, remembered: Remembered) -> Config:
    if last := plan_start(config, remembered).remembered_model:
        first = config.models[0].model_copy(update={"model": str(last)})
        return config.model_copy(update={"models": (first,)})
    return config


def _dry_run(config: Config) -> None:
    remembered = Remembered(config.data_dir)
    for entry in _with_remembered_model(config, remembered).models:
        if entry.backend:
            print(f"{', '.join(entry.backend)}: another server runs this model.")
        else:
            source = LocalSource(entry, config, None, remembered.choices_for)
            fit = asyncio.run(source.dry_run())
            print(source.names[0], *fit.lines(), *filter(None, [fit.warning]), sep="\n  ")


def _run_model(arguments: Sequence[str], *, checks: bool, is_program: bool) -> int:
    logging.basicConfig(format=LINE, datefmt="%H:%M:%S")
    logging.getLogger().addHandler(problems := Problems())
    flags = read_flags(arguments)
    usual = logging.WARNING if checks else logging.INFO
    # A check has a report of its own, but its downloads must not be silent.
    logging.getLogger(progress.__name__).setLevel(logging.INFO)
    logging.getLogger("tapster").setLevel(logging.DEBUG if flags.pop("verbose", False) else usual)
    os.environ.update(flags.pop("environment", {}))
    clears, is_dry = flags.pop("clear_cache", False), flags.pop("dry_run", False)
    if (with_report := flags.pop("report", False)) and not checks:
        raise StartupError("--report goes with the check: tapster check MODEL --report")
    config = load_config(
        flags.pop("config", None), flags | {"launch": True} if is_program else flags
    )
    if checks:
        config = _with_remembered_model(config, Remembered(config.data_dir))
        return check(config, with_report=with_report)
    if clears or is_dry:
        (clear_cache if clears else _dry_run)(config)
    else:
        serve(config, problems, is_program=is_program)
    _abandon_download(0)
    return 0


def _abandon_download(code: int) -> None:
    """Its thread cannot be interrupted. The next start goes on from what is on the disk."""
    if is_downloading():
        for compiler in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                compiler.kill()
        os._exit(code)


def main(
    arguments: Sequence[str] | None = None, tell: Callable[[str], object] | None = None
) -> int:
    """`tell` is how the program, which has no terminal, shows why it has stopped."""
    words = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name in another alphabet must not fail a command that has worked.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if words and words[0] in _COMMANDS:
            return _run_command(words[0], words[1:])
        checks = list(words[:1]) == ["check"]
        return _run_model(words[1:] if checks else words, checks=checks, is_program=bool(tell))
    except StartupError as error:
        print(f"tapster: {error}", file=sys.stderr)
        if tell:
            tell(str(error))
        return 1
    except KeyboardInterrupt:
        _abandon_download(_INTERRUPTED)
        return _INTERRUPTED
