"""Fetch what a model needs from the Hugging Face hub into the hub's own cache."""

import glob
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.file_download import repo_folder_name

from tapster.native.errors import StartupError
from tapster.native.loading.split_files import parts_of
from tapster.proxy.models.files import checkpoint, conversions, gguf_names

logger = logging.getLogger(__name__)

_LISTING_TIMEOUT_SECONDS = 30


def fetch(repo: str, quant: str | None) -> Path:
    """The GGUF's first part or, for a repo without GGUFs, the folder of its checkpoint."""
    with _explain_failures(repo):
        return _find_downloaded(repo, quant) or _download_model(repo, quant)


def fetch_files(repo: str, files: Sequence[str]) -> Path:
    """A folder with those of the files that the repo has. The library falls back on its cache."""
    with _explain_failures(repo):
        return Path(snapshot_download(repo, allow_patterns=list(files)))


def fetch_projector(repo: str, model: Path) -> Path | None:
    """The mmproj of a GGUF that came from this repo, as the repo was then."""
    snapshot = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    with _explain_failures(repo):
        listing = _cached_listing(repo, snapshot, quant="any")
        if (name := gguf_names.choose_projector(listing, model.name, is_repo=True)) is None:
            return None
        if not (snapshot / name).is_file():
            logger.info("Downloading %s from %s. --no-mmproj does without.", name, repo)
            snapshot_download(repo, revision=snapshot.name, allow_patterns=[glob.escape(name)])
        if not (snapshot / name).is_file():
            raise ConnectionError("the download did not finish")
        return snapshot / name


def _find_downloaded(repo: str, quant: str | None) -> Path | None:
    # Older snapshots count too: an edit to a repo's README starts a new one.
    cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    snapshots = sorted(cache.glob("snapshots/*"), key=lambda s: s.stat().st_mtime, reverse=True)
    for snapshot in snapshots:
        try:
            listing = _cached_listing(repo, snapshot, quant)
            first_part = _choose_gguf(repo, listing, quant)
            if first_part is None:
                needed = _metadata_files(listing) + checkpoint.weight_files(snapshot)
            else:
                needed = parts_of(first_part)
        except StartupError:
            continue  # the repo may have gained the model since
        if all((snapshot / file).is_file() for file in needed):
            return snapshot if first_part is None else snapshot / first_part
    return None


def _cached_listing(repo: str, snapshot: Path, quant: str | None) -> list[str]:
    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:
        # Another program fetched single files. They can answer for a named quant, but
        # they do not say which of the repo's quants is the default.
        files = snapshot.rglob("*.gguf") if quant else ()
        return [file.relative_to(snapshot).as_posix() for file in files]


def _download_model(repo: str, quant: str | None) -> Path:
    info = HfApi().model_info(repo, timeout=_LISTING_TIMEOUT_SECONDS)
    listing = [file.rfilename for file in info.siblings or []]
    first_part = _choose_gguf(repo, listing, quant)
    if first_part is not None:
        logger.info("Downloading %s from %s", gguf_names.model_name(first_part), repo)
        return _download(repo, listing, parts_of(first_part)) / first_part

    logger.info("Downloading %s", repo)
    folder = _download(repo, listing, _metadata_files(listing))
    conversions.check_convertible(folder)
    return _download(repo, listing, _metadata_files(listing) + checkpoint.weight_files(folder))


def _choose_gguf(repo: str, listing: list[str], quant: str | None) -> str | None:
    """None when the repo has a checkpoint to convert instead."""
    if models := gguf_names.list_models(listing):
        return gguf_names.choose_model(models, quant, repo)
    conversions.require_checkpoint(repo, listing, quant)
    return None


def _metadata_files(listing: list[str]) -> list[str]:
    return [file for file in checkpoint.METADATA if file in listing]


def _download(repo: str, listing: list[str], files: list[str]) -> Path:
    if missing := [file for file in files if file not in listing]:
        raise StartupError(f"{repo} lacks {', '.join(missing)}. Choose another quant or repo.")
    folder = Path(snapshot_download(repo, allow_patterns=[glob.escape(file) for file in files]))
    # When the connection drops, the library hands back whatever it has cached.
    if not all((folder / file).is_file() for file in files):
        raise ConnectionError("the download did not finish")
    return folder


@contextmanager
def _explain_failures(repo: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then set HF_TOKEN "
            "to an access token of that account. Or use a GGUF of it from an open repo."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{repo}: no such file or folder, and no such repo on Hugging Face. Check the "
            "spelling. If the repo is private, set HF_TOKEN to a token that can read it."
        ) from error
    except Exception as error:
        # The library's transports raise unrelated types, which all have the same remedy.
        raise StartupError(
            f"Could not download {repo} ({type(error).__name__}: {error}). Check your connection "
            f"and the free space in {constants.HF_HUB_CACHE} and start again, or give --model a "
            "GGUF file that you have."
        ) from error
