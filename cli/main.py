"""The `tapster` command."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from tapster.cli import commands
from tapster.cli.server import serve
from tapster.native.cache.file_names import clear_folder
from tapster.native.errors import StartupError
from tapster.proxy.config import Config, load_config

_SERVER_FLAGS = (
    ("--host", "ADDRESS", "where to listen (127.0.0.1); any but loopback needs a key"),
    ("--port", "N", "the port (5001)"),
    ("--api-key", "KEY", "require this key on every route but /health"),
    ("--data-dir", "FOLDER", "where characters, converted models and the disk cache are kept"),
)
# The other spellings are llama-server's.
_MODEL_FLAGS = (
    ("--model -m", "MODEL", "a GGUF file, a folder, or OWNER/REPO[:QUANT] on Hugging Face"),
    ("--alias -a", "NAME", "the name that frontends are shown"),
    ("--chat-format", "NAME", "a layout in place of the model's template, such as chatml"),
    ("--unload-after", "SECONDS", "free the model's memory when it has been idle this long"),
    ("--rpc-servers --rpc", "HOST:PORT,...", "llama.cpp RPC servers to spread the layers over"),
    ("--ctx-size -c", "N", "tokens of context, shared by all requests (8192)"),
    ("--parallel -np", "N", "requests that run at once (4)"),
    ("--threads -t", "N", "CPU threads (one for each core)"),
    ("--threads-batch -tb", "N", "CPU threads for prompts (as --threads)"),
    ("--gpu-layers --n-gpu-layers -ngl", "N", "a number, all, or auto for as many as fit (auto)"),
    ("--batch-size -b", "N", "tokens in one slice of a prompt (512)"),
    ("--ubatch-size -ub", "N", "tokens that are computed together (512)"),
    ("--flash-attn -fa", "on|off|auto", "flash attention (auto)"),
    ("--cache-type-k -ctk", "TYPE", "f32, f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl (f16)"),
    ("--cache-type-v -ctv", "TYPE", "the same, for values (f16)"),
    ("--rope-scaling", "none|linear|yarn", "this and the other RoPE flags default to the model's"),
    ("--rope-scale", "N", "stretches the context N times"),
    ("--rope-freq-base", "N", "the base frequency"),
    ("--rope-freq-scale", "N", "the inverse of --rope-scale"),
    ("--yarn-orig-ctx", "N", "the length that the model was trained on"),
    ("--yarn-ext-factor", "N", "how much YaRN extrapolates, 0 to 1"),
    ("--yarn-attn-factor", "N", "YaRN's gain on attention"),
    ("--yarn-beta-fast", "N", "YaRN's low correction dimension"),
    ("--yarn-beta-slow", "N", "YaRN's high correction dimension"),
)
_BACKEND_FLAGS = (
    ("--backend", "URL,...", "other servers that run the model; --model then names theirs"),
    ("--backend-kind", "KIND", "skip finding out which kind of server it is"),
    ("--backend-key", "KEY", "the key that it needs"),
    ("--backend-timeout", "SECONDS", "how long it may stay silent (600)"),
)
_CACHE_FLAGS = (
    ("--cache-mode", "MODE", "auto, splice, exact or off (auto)"),
    ("--cache-ram -cram", "MIB", "RAM for idle chats (a quarter of it, at most 8192)"),
    ("--cache-disk", "MIB", "disk for idle chats; 0 writes nothing (8192)"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tapster",
        usage="tapster [--model MODEL] [--config FILE] [options]\n"
        "       tapster import|list|export|last-prompt [--help]",
        description="A local LLM server that evaluates only what changed in a chat.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        "--config_file",
        type=Path,
        metavar="FILE",
        help="a TOML file, or llama-cpp-python's JSON; flags win over it",
    )
    parser.add_argument("--verbose", action="store_true", help="show llama.cpp's own log")
    parser.add_argument("--version", action="version", version=version("tapster"))
    groups = [parser.add_argument_group(name) for name in ("server", "model", "cache", "remote")]
    server, model, cache, _ = groups
    tables = (_SERVER_FLAGS, _MODEL_FLAGS, _CACHE_FLAGS, _BACKEND_FLAGS)
    for group, flags in zip(groups, tables, strict=True):
        for names, metavar, text in flags:
            group.add_argument(*names.split(), metavar=metavar, help=text)
    switch = argparse.BooleanOptionalAction
    server.add_argument("--no-api-key", action="store_true", help="serve the network with no key")
    server.add_argument(
        "--show-prompts", action=switch, help="list prompts on the status page (off)"
    )
    model.add_argument(
        "--kv-offload", "-kvo", action=switch, help="keep the KV cache on the GPU (on)"
    )
    model.add_argument("-nkvo", dest="kv_offload", action="store_false", help="as --no-kv-offload")
    model.add_argument("--swa-full", action=switch, help="let a sliding-window model splice (off)")
    cache.add_argument("--heal", action=switch, help="make a spliced chat exact when idle (on)")
    cache.add_argument("--clear-cache", action="store_true", help="empty the disk cache and exit")
    return parser


_COMMANDS = {
    "import": (commands.import_files, "Store cards, lorebooks and other programs' presets."),
    "list": (commands.list_files, "Show what is stored, and what is wrong with any of it."),
    "export": (commands.export_card, "Write a stored card as JSON, or as a PNG card."),
    "last-prompt": (commands.show_last_prompt, "Print a running server's last prompt."),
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
    elif name == "export":
        parser.add_argument("card", metavar="CARD")
        parser.add_argument("file", type=Path, metavar="FILE")
    return parser


def _run_command(name: str, arguments: Sequence[str]) -> int:
    options = _command_parser(name).parse_args(arguments)
    flags = {key: value for key, value in vars(options).items() if key in Config.model_fields}
    # The commands print what is wrong themselves.
    logging.getLogger("tapster").addHandler(logging.NullHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name in another alphabet must not fail an import that has worked.
        sys.stdout.reconfigure(errors="backslashreplace")
    return _COMMANDS[name][0](load_config(options.config, flags), options)


def _start_logging(*, verbose: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("tapster").setLevel(logging.DEBUG if verbose else logging.INFO)


def _clear_cache(config: Config) -> None:
    try:
        freed = clear_folder(config.cache_folder)
    except OSError as error:
        raise StartupError(f"The disk cache was not cleared: {error}") from error
    print(f"Freed {freed / 2**20:.1f} MiB in {config.cache_folder}.")


def _run_server(arguments: Sequence[str]) -> int:
    flags = vars(_parser().parse_args(arguments))
    _start_logging(verbose=flags.pop("verbose", False))
    action = _clear_cache if flags.pop("clear_cache", False) else serve
    action(load_config(flags.pop("config", None), flags))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    try:
        return (
            _run_command(words[0], words[1:])
            if words and words[0] in _COMMANDS
            else _run_server(words)
        )
    except StartupError as error:
        print(f"tapster: {error}", file=sys.stderr)
        return 1
