"""The flags of the command that serves, and their reading."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tapster.cli.other_servers.kcpps import read_kcpps
from tapster.cli.other_servers.tables import OTHER_FLAGS
from tapster.cli.other_servers.translation import merged, settle, translate
from tapster.native.errors import StartupError
from tapster.presets.files.schema import nearest
from tapster.presets.settings.forms import Json
from tapster.proxy.config import KOBOLD_SUFFIXES

_OTHERS = "other_servers_flags"
# Other servers spell "choose for me" with these values.
_MEANS_DEFAULT = {
    "ctx_size": ("0",),
    "embedding_ctx_size": ("0",),
    "image_min_tokens": ("0", "-1"),
    "image_max_tokens": ("0", "-1"),
    "threads": ("0", "-1"),
    "threads_batch": ("0", "-1"),
    "parallel": ("-1",),
    "cache_ram": ("-1",),
    "rope_freq_base": ("0", "0.0"),
    "rope_freq_scale": ("0", "0.0"),
}
_INTRODUCTION = """\
A local LLM server that reads only what changed in a chat.

examples:
  tapster --launch                   start with your last model, and open the page
  tapster model.gguf -c 16384        run this file, with 16,384 tokens of context
  tapster OWNER/REPO:Q4_K_M          download a model from Hugging Face, and run it
  tapster settings.kcpps             start as KoboldCpp would
  tapster model.gguf --dry-run       see what would fit, without loading it

the ten flags that most people need:
  --launch               open the page, where you can choose and download models
  --model MODEL          the model to run
  --models-dir FOLDER    a folder whose models the page lists
  --ctx-size N           how many tokens the model can read at once
  --gpu-layers N         how much of the model goes on the GPU
  --dry-run              print what would fit, and exit
  --port N               the port, which is 5001 unless you set it
  --host ADDRESS         0.0.0.0 lets other machines in
  --api-key KEY          the key that they must then send
  --config FILE          read all of these from a file

All flags follow, with their defaults in brackets.
"""
_SERVER_FLAGS = (
    ("--host", "ADDRESS", "where to listen (127.0.0.1); any but loopback needs a key"),
    ("--port", "N", "the port (5001)"),
    ("--api-key", "KEY", "require this key on every route but /health"),
    ("--data-dir", "FOLDER", "where characters, converted models and the disk cache are kept"),
    ("--ssl-cert-file", "FILE", "serve HTTPS with this PEM certificate"),
    ("--ssl-key-file", "FILE", "its private key, if that is not in the same file"),
)
# The other spellings are llama-server's.
_MODEL_FLAGS = (
    ("--model -m", "MODEL", "a GGUF file, a folder, or OWNER/REPO[:QUANT] on Hugging Face"),
    ("--alias -a", "NAME", "the name that frontends are shown"),
    ("--chat-format", "NAME", "a layout in place of the model's template, such as chatml"),
    ("--chat-template-file", "FILE", "a Jinja template in place of the model's own"),
    (
        "--reasoning-budget",
        "N",
        "the most tokens that a reply may reason for; 0 is none (no limit)",
    ),
    ("--mmproj -mm", "FILE", "the projector that lets the model see pictures (found beside it)"),
    ("--image-min-tokens", "N", "the fewest tokens for a picture, where the model can vary them"),
    ("--image-max-tokens", "N", "the most (both default to the model's)"),
    ("--unload-after", "SECONDS", "free the model's memory when it has been idle this long"),
    ("--rpc-servers --rpc", "HOST:PORT,...", "llama.cpp RPC servers to spread the layers over"),
    ("--ctx-size -c", "N", "tokens of context, shared by all requests (as many as fit)"),
    ("--parallel -np", "N", "requests that run at once (4, or fewer if memory is short)"),
    ("--threads -t", "N", "CPU threads (one for each fast core)"),
    ("--threads-batch -tb", "N", "CPU threads for prompts (as --threads)"),
    (
        "--batch-size -b",
        "N",
        "tokens in one slice of a prompt (as -ub; 4 times that on several GPUs)",
    ),
    ("--ubatch-size -ub", "N", "tokens that are computed together (512)"),
    ("--cache-type-k -ctk", "TYPE", "f32, f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl (f16)"),
    ("--cache-type-v -ctv", "TYPE", "the same, for values (f16)"),
    ("--speculate", "on|off|mtp", "try several tokens a step; mtp uses the model's own head (on)"),
    ("--model-draft -md", "MODEL", "a small model of the same family, to draft tokens"),
    ("--draft-max", "N", "the most tokens in one draft, up to 31 (15)"),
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
_GPU_FLAGS = (
    ("--llama-build", "KIND", "auto, cuda, vulkan, metal, cpu, or source to compile it (auto)"),
    ("--llama-dir", "FOLDER", "a build of llama.cpp of your own"),
    ("--llama-mirror", "URL", "another address that has the files of llama.cpp's release"),
    ("--gpu-layers --n-gpu-layers -ngl", "N", "a number, all, or auto for as many as fit (auto)"),
    ("--gpu-layers-draft -ngld", "N", "the same, for the draft model (all, if a GPU is in use)"),
    ("--gpu-memory", "MIB,...", "the free memory of each GPU, in place of what it reports"),
    ("--fit-target -fitt", "MIB,...", "the memory to leave free on each GPU (1024)"),
    ("--device -dev", "NAME,...", "the GPUs to use, such as CUDA1, or none (all dedicated ones)"),
    ("--split-mode -sm", "MODE", "layer, row, tensor, or none for the main GPU alone (layer)"),
    ("--main-gpu -mg", "N", "the number of the main GPU (0)"),
    ("--n-cpu-moe -ncmoe", "N", "keep the experts of the first N layers in RAM (as needed)"),
)
_BACKEND_FLAGS = (
    ("--backend", "URL,...", "other servers that run the model; --model then names theirs"),
    ("--backend-kind", "KIND", "skip finding out which kind of server it is"),
    ("--backend-key", "KEY", "the key that it needs"),
    ("--backend-timeout", "SECONDS", "how long it may stay silent (600)"),
)
_EMBEDDING_FLAGS = (
    (
        "--embedding-model",
        "MODEL",
        "a model for Vector Storage and /v1/embeddings, named as --model",
    ),
    ("--reranker-model", "MODEL", "a model for /v1/rerank"),
    ("--embedding-ctx-size", "N", "the most tokens that either reads of a text (2048)"),
    ("--pooling", "mean|cls|last", "how a text's tokens make one vector (the model's)"),
)
_CACHE_FLAGS = (
    ("--cache-mode", "MODE", "auto, splice, exact or off (auto)"),
    ("--cache-noticed-seconds", "S", "the least wait that auto splices to save (0.2)"),
    (
        "--idle-seconds",
        "S",
        "the most work to do ahead after each request; 0 is none",
    ),
    ("--cache-ram -cram", "MIB", "RAM for idle chats (a quarter of it, at most 8192)"),
    ("--cache-disk", "MIB", "disk for idle chats; 0 writes nothing (8192)"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tapster",
        usage="tapster [MODEL] [--config FILE] [options]\n"
        "       tapster check [MODEL] [--report] [--config FILE] [options]\n"
        "       tapster import|export|backup|list|last-prompt|install-extension [--help]",
        description=_INTRODUCTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="The flags of llama-server and KoboldCpp work too; see docs/connecting.md.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        "--config_file",
        type=Path,
        metavar="FILE",
        help="TOML, KoboldCpp's .kcpps or llama-cpp-python's JSON; flags win over it",
    )
    parser.add_argument("--verbose", action="store_true", help="show llama.cpp's own log")
    parser.add_argument("--version", action="version", version=version("tapster"))
    groups = [
        parser.add_argument_group(name)
        for name in ("server", "model", "GPU", "cache", "embeddings", "remote")
    ]
    server, model, gpu, cache, embeddings, _ = groups
    tables = (
        _SERVER_FLAGS,
        _MODEL_FLAGS,
        _GPU_FLAGS,
        _CACHE_FLAGS,
        _EMBEDDING_FLAGS,
        _BACKEND_FLAGS,
    )
    for group, flags in zip(groups, tables, strict=True):
        for names, metavar, text in flags:
            group.add_argument(*names.split(), metavar=metavar, help=text)
    switch = argparse.BooleanOptionalAction
    server.add_argument("--launch", action="store_true", help="open the page in your browser")
    server.add_argument(
        "--models-dir", action="append", metavar="FOLDER", help="list its models on the page"
    )
    model.add_argument(
        "--override-kv",
        action="extend",
        type=lambda rules: rules.split(","),
        metavar="KEY=TYPE:VALUE,...",
        help="use these in place of the keys in the model's file",
    )
    server.add_argument("--no-api-key", action="store_true", help="serve the network with no key")
    server.add_argument(
        "--show-prompts", action=switch, help="list prompts on the status page (off)"
    )
    model.add_argument(
        "--kv-offload", "-kvo", action=switch, help="keep the KV cache on the GPU (on)"
    )
    model.add_argument("-nkvo", dest="kv_offload", action="store_false", help="as --no-kv-offload")
    model.add_argument(
        "--swa-full",
        action=switch,
        help="keep all of a sliding-window model's cells in the KV pool (off)",
    )
    model.add_argument(
        "--flash-attn",
        "-fa",
        nargs="?",
        const="on",
        metavar="on|off|auto",
        help="flash attention (auto)",
    )
    model.add_argument(
        "--repack", action=switch, help="rearrange weights for the CPU's fastest kernels (on)"
    )
    model.add_argument("-nr", dest="repack", action="store_false", help="as --no-repack")
    model.add_argument("--mmap", action=switch, help="map the file, and do not copy it to RAM (on)")
    model.add_argument(
        "--mlock", action=switch, help="keep the system from paging the model out (off)"
    )
    model.add_argument(
        "--no-mmproj", dest="mmproj_auto", action="store_false", help="load no projector"
    )
    model.add_argument("--mmproj-offload", action=switch, help="run the projector on the GPU (on)")
    model.add_argument(
        "--lora",
        "--lora-scaled",
        action="extend",
        nargs="+",
        metavar="FILE[:SCALE]",
        help="LoRA adapters, which requests and characters may choose by their files' names",
    )
    model.add_argument(
        "--lora-init-without-apply",
        action="store_true",
        help="apply an adapter only where a request or a character chooses it",
    )
    gpu.add_argument(
        "--tensor-split",
        "-ts",
        nargs="+",
        metavar="SHARE,...",
        help="each GPU's share of the layers (as fits)",
    )
    gpu.add_argument("--cpu-moe", "-cmoe", action="store_true", help="keep all experts in RAM")
    gpu.add_argument(
        "--override-tensor",
        "-ot",
        action="append",
        metavar="PATTERN=PLACE",
        help="put the tensors that match there, such as exps=CPU",
    )
    gpu.add_argument(
        "--dry-run", action="store_true", help="print where the model would go, and exit"
    )
    cache.add_argument(
        "--report", action="store_true", help="with check: time two chats, to paste into an issue"
    )
    cache.add_argument("--heal", action=switch, help="make a spliced chat exact when idle (on)")
    cache.add_argument(
        "--clear-cache",
        action="store_true",
        help="forget all cached chats, also in a running server",
    )
    embeddings.add_argument("--embedding-gpu", action=switch, help="run both on the GPU (off)")
    _add_other_servers(parser)
    return parser


class _Collect(argparse.Action):
    """Keeps another server's flags as they came, in their order."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        value = True if self.nargs == 0 or values is None else values
        vars(namespace).setdefault(_OTHERS, []).append((option_string, value))


def _add_other_servers(parser: argparse.ArgumentParser) -> None:
    counts: dict[str, int | str | None] = {"0": 0, "1": None, "2": 2}
    for name, flag in OTHER_FLAGS.items():
        nargs = counts.get(flag.takes, flag.takes)
        parser.add_argument(name, action=_Collect, nargs=nargs, help=argparse.SUPPRESS)


def read_flags(words: Sequence[str]) -> Json:
    """By the names of the config's keys. A launcher file's flags lie under those that are typed."""
    parser = _parser()
    namespace, rest = parser.parse_known_args(words)
    own = vars(namespace)
    others = own.pop(_OTHERS, [])
    flags = _bare_words(parser, rest) | translate(others) | own
    config = flags.get("config")
    if config and config.suffix.lower() in KOBOLD_SUFFIXES:
        flags = merged(read_kcpps(flags.pop("config")), flags)
        if flags.keys().isdisjoint(("model", "hf_repo", "backend")):
            raise StartupError(f"{config} names no model. Add --model FILE.")
    return {
        name: value
        for name, value in settle(flags).items()
        if str(value) not in _MEANS_DEFAULT.get(name, ())
    }


def _bare_words(parser: argparse.ArgumentParser, words: list[str]) -> Json:
    """KoboldCpp takes a model or a launcher file, and then a port, with no flag before them."""
    for word in words:
        if word.startswith("-"):
            name = word.partition("=")[0]
            own = parser._option_string_actions
            parser.error(f"{name} is not a flag.{nearest(name, own)}")
    if len(words) > 2 or not all(map(str.isdigit, words[1:])):
        parser.error(f"{words[1]} follows no flag. Put a path with spaces into quotes.")
    flags: Json = dict(zip(("model", "port"), words, strict=False))
    if words and Path(words[0]).suffix.lower() in (*KOBOLD_SUFFIXES, ".toml", ".json"):
        flags["config"] = Path(flags.pop("model"))
    elif words:
        flags |= translate([("--model_param", words[0])])
    return flags
