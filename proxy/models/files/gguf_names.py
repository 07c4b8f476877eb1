"""What a GGUF's file name tells: its quant, its parts, and whether it is a model at all."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tapster.native.errors import StartupError
from tapster.native.loading.split_files import PART, parts_of

# The usual balance of size and quality first, then its neighbours, then the extremes.
_PREFERRED = (
    *("Q4_K_M", "Q4_K", "Q4_K_S", "Q4_K_L", "Q4_K_XL", "IQ4_XS", "IQ4_NL"),
    *("MXFP4", "MXFP4_MOE", "NVFP4"),
    *("Q5_K_M", "Q5_K", "Q5_K_S", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0"),
    *("Q3_K_L", "Q3_K_M", "IQ3_M", "Q3_K_S", "F16", "FP16", "BF16", "Q2_K", "F32", "FP32"),
)

_PROJECTOR_QUANTS = ("F16", "FP16", "BF16", "Q8_0", "F32")
_PIECE = re.compile(r"\.gguf(\.part\d+of\d+|-split-[a-z]+)\Z", re.IGNORECASE)
_NO_NAME = ("mmproj", "model", "ud", "i1")

_QUANT = re.compile(
    r"(?<![a-z0-9])([it]?q\d(?:_(?:[014589klmps]|nl|xx?[sl]))*|(?:b?f|fp)(?:16|32)|mxfp4(?:_moe)?|nvfp4)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)


# Draft heads for speculative decoding, which are published beside the model. In capitals, as in
# "Model-MTP-Q4_K_M", the word marks a whole model that has such a head built in.
_DRAFT = re.compile(r"(?<![a-z0-9])(mtp|eagle3|dflash|dspark)-|\A(?i:mtp|eagle3|dflash|dspark)-")


def model_name(file: str) -> str:
    name = PART.sub("", PurePosixPath(file).name)
    return re.sub(r"\.gguf$", "", name, flags=re.IGNORECASE)


def list_models(files: Iterable[str]) -> list[str]:
    """The first part of each model among `files`, which are relative paths with slashes."""
    return sorted({parts_of(file)[0] for file in files if _is_model(file)})


def refuse_pieces(files: Iterable[str], source: str) -> None:
    """Some publishers cut a large GGUF's bytes into pieces, which are no GGUFs themselves."""
    if piece := next((file for file in sorted(files) if _PIECE.search(file)), None):
        raise StartupError(
            f"{source} holds a model in pieces, such as {PurePosixPath(piece).name}. They are "
            "sound, but must first be joined in order into one .gguf file, with cat or with "
            "Windows' copy /b."
        )


def list_projectors(files: Iterable[str]) -> list[str]:
    return [
        file
        for file in sorted(files)
        if file.lower().endswith(".gguf")
        and "mmproj" in file.lower()
        and not PurePosixPath(file).name.startswith(".")
    ]


def choose_projector(files: Iterable[str], model: str, *, is_repo: bool = False) -> str | None:
    """Of these files, the mmproj that belongs to the model, if their names tell."""
    names = sorted(files)
    found = list_projectors(names)
    own = [file for file in found if _family_name(file) == _family_name(model)]
    # A name such as mmproj-F16.gguf tells nothing, so it counts only beside a single model.
    # A folder may hold any models, but a repo holds the variants of one.
    is_alone = is_repo or len({_family_name(other) for other in list_models(names)}) == 1
    if not own and is_alone and len(set(map(_family_name, found))) == 1:
        own = found
    return min(own, key=_projector_rank, default=None)


def _family_name(file: str) -> str:
    """Without what differs between the quants of one model and its projectors."""
    name = _QUANT.sub("", model_name(file)).lower()
    return "".join(word for word in re.findall(r"[a-z0-9]+", name) if word not in _NO_NAME)


def _projector_rank(file: str) -> int:
    quant = quant_of(file)
    return _PROJECTOR_QUANTS.index(quant) if quant in _PROJECTOR_QUANTS else len(_PROJECTOR_QUANTS)


def by_preference(models: Iterable[str]) -> list[str]:
    """The quants that suit most people come first."""

    def rank(model: str) -> int:
        quant = quant_of(model)
        return _PREFERRED.index(quant) if quant in _PREFERRED else len(_PREFERRED)

    return sorted(models, key=rank)


def are_one_model(models: list[str]) -> bool:
    """Whether they differ only by quant."""
    return len({_QUANT.sub("", model_name(model)).lower() for model in models}) == 1


def choose_model(models: list[str], quant: str | None, source: str) -> str:
    matches = _preferred(models) if quant is None else _matching(models, quant)
    if len(matches) == 1:
        return matches[0]
    if quant is None:
        raise ask_to_choose(f"{source} has several models", models, source)
    if matches:
        raise ask_to_choose(f"{source} has several models that match {quant}", models, source)
    raise ask_to_choose(f"{source} has no {quant}", models, source)


def ask_to_choose(problem: str, models: list[str], source: str) -> StartupError:
    listing = "".join(f"\n  {source}:{_selector(model, models)}" for model in models)
    return StartupError(f"{problem}. Name one of these:{listing}")


def _is_model(file: str) -> bool:
    name = PurePosixPath(file).name.lower()
    if not name.endswith(".gguf") or name.startswith(".") or "mmproj" in file.lower():
        return False
    if _DRAFT.search(PurePosixPath(file).name):
        return False
    # A quant made with an importance matrix often says so in its name, and is a model.
    return "imatrix" not in name or "Q" in (quant_of(name) or "")


def quant_of(file: str) -> str | None:
    # The last, as a quant made from "model-f16" is often named "model-f16-Q4_K_M".
    found: list[str] = _QUANT.findall(file)
    return found[-1].upper() if found else None


def _preferred(models: list[str]) -> list[str]:
    for quant in _PREFERRED:
        if matches := [model for model in models if quant_of(model) == quant]:
            return matches
    return models


def _matching(models: list[str], wanted: str) -> list[str]:
    """By path, else by file name, else by quant, else by whole words such as UD-Q4_K_XL."""
    if wanted in models:
        return [wanted]
    if named := [m for m in models if model_name(m).lower() == model_name(wanted).lower()]:
        return named
    if _QUANT.fullmatch(wanted):
        return [model for model in models if quant_of(model) == wanted.upper()]
    words = re.compile(rf"(?<![^-./ ]){re.escape(wanted)}(?=[-./ ])", re.IGNORECASE)
    return [model for model in models if words.search(model)]


def _selector(model: str, models: list[str]) -> str:
    """What to type after the colon to get `model`."""
    quant = quant_of(model)
    shared = sum(quant_of(other) == quant for other in models) > 1
    return model if quant is None or shared else quant
