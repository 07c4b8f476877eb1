"""Chooses what a model needs from a repo on the Hugging Face hub, and explains failures."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from tapster.native.errors import UNEXPLAINED, StartupError
from tapster.native.loading.split_files import parts_of
from tapster.proxy.download import Unreachable, unreachable
from tapster.proxy.models.files import checkpoint, conversions, gguf_header, gguf_names, hub_cache
from tapster.proxy.models.files.hub_cache import Listing
from tapster.proxy.progress import reporting

logger = logging.getLogger(__name__)


def fetch(repo: str, quant: str | None) -> Path:
    """The GGUF's first part or, for a repo without GGUFs, the folder of its checkpoint."""
    with explain_failures(repo):
        return find_downloaded(repo, quant) or _download_model(repo, quant)


def fetch_files(repo: str, files: Sequence[str]) -> Path:
    """A folder with those of the files that the repo has. With no network, the cache serves."""
    try:
        with explain_failures(repo):
            listing = latest_listing(repo)
            return hub_cache.fetch(listing, [file for file in files if file in listing.files])
    except Unreachable:
        for snapshot in hub_cache.snapshots(repo):
            if (snapshot / files[0]).is_file():
                return snapshot
        raise


def fetch_projector(repo: str, model: Path) -> Path | None:
    """The mmproj of a GGUF that came from this repo, as the repo was then."""
    snapshot = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    with explain_failures(repo):
        listing = _cached_listing(repo, snapshot, quant="any")
        if (
            name := gguf_names.choose_projector([*listing.files], model.name, is_repo=True)
        ) is None:
            return None
        if not (snapshot / name).is_file():
            logger.info("Downloading %s from %s. --no-mmproj does without.", name, repo)
            hub_cache.fetch(listing, [name], is_latest=False)
        return snapshot / name


def fetch_header(listing: Listing, name: str) -> bytes:
    """A GGUF without its weights."""
    remote = hub_cache.remote_file(listing, name)
    part = {"Range": f"bytes=0-{gguf_header.MOST_BYTES}", "Accept-Encoding": "identity"}
    with (
        explain_failures(listing.repo),
        get_session().stream(
            "GET",
            remote.url,
            headers={**remote.headers, **part},
            timeout=remote.stall_seconds,
            follow_redirects=True,
        ) as response,
    ):
        if not response.is_success:
            response.read()
            hf_raise_for_status(response)
        try:
            return gguf_header.read_header(response.iter_bytes())
        except ValueError as error:
            raise StartupError(f"{name} cannot be used, as {error}.") from error


def find_downloaded(repo: str, quant: str | None) -> Path | None:
    # Older snapshots count too: an edit to a repo's README starts a new one.
    for snapshot in hub_cache.snapshots(repo):
        try:
            listing = _cached_listing(repo, snapshot, quant)
            first_part = _choose_gguf(listing, quant)
            if first_part is None:
                needed = _metadata_files(listing) + checkpoint.weight_files(snapshot)
            else:
                needed = parts_of(first_part)
        except StartupError:
            continue  # the repo may have gained the model since
        if all((snapshot / file).is_file() for file in needed):
            return snapshot if first_part is None else snapshot / first_part
    return None


def _cached_listing(repo: str, snapshot: Path, quant: str | None) -> Listing:
    if listing := hub_cache.cached_listing(repo, snapshot.name):
        return listing
    # Another program fetched single files. They can answer for a named quant, but they do not say
    # which of the repo's quants is the default.
    files = snapshot.rglob("*.gguf") if quant else ()
    names = (file.relative_to(snapshot).as_posix() for file in files)
    return Listing(repo, snapshot.name, dict.fromkeys(names))


def latest_listing(repo: str) -> Listing:
    with reporting(f"Asking {constants.ENDPOINT} for {repo}"):
        return hub_cache.latest_listing(repo)


def _download_model(repo: str, quant: str | None) -> Path:
    listing = latest_listing(repo)
    first_part = _choose_gguf(listing, quant)
    if first_part is not None:
        logger.info("Downloading %s from %s, once.", gguf_names.model_name(first_part), repo)
        return _download(listing, parts_of(first_part)) / first_part

    logger.info("Downloading %s, once.", repo)
    folder = _download(listing, _metadata_files(listing))
    conversions.check_convertible(folder)
    return _download(listing, checkpoint.weight_files(folder))


def _choose_gguf(listing: Listing, quant: str | None) -> str | None:
    """None when the repo has a checkpoint to convert instead."""
    if models := gguf_names.list_models([*listing.files]):
        return gguf_names.choose_model(models, quant, listing.repo)
    conversions.require_checkpoint(listing.repo, [*listing.files], quant)
    return None


def _metadata_files(listing: Listing) -> list[str]:
    return [file for file in checkpoint.METADATA if file in listing.files]


def _download(listing: Listing, files: list[str]) -> Path:
    if missing := [file for file in files if file not in listing.files]:
        raise StartupError(
            f"{listing.repo} lacks {', '.join(missing)}. Choose another quant or repo."
        )
    return hub_cache.fetch(listing, files)


@contextmanager
def explain_failures(repo: str) -> Iterator[None]:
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
    except errors.OfflineModeIsEnabled as error:
        raise Unreachable(
            f"{repo} has not been downloaded, and --offline or HF_HUB_OFFLINE forbids that."
        ) from error
    except errors.HfHubHTTPError as error:
        raise Unreachable(
            f"{constants.ENDPOINT} answered {error.response.status_code} for {repo}. Try again "
            "later, or name another mirror in HF_ENDPOINT."
        ) from error
    except Exception as error:
        # A proxy's address that the client cannot read is a plain ValueError.
        if isinstance(error, httpx2.HTTPError) or "proxy" in str(error):
            raise unreachable(constants.ENDPOINT, error) from error
        if isinstance(error, OSError) and error.filename:
            raise StartupError(
                f"{error.filename} cannot be used: {error.strerror}. HF_HOME chooses another "
                "folder for downloads."
            ) from error
        logger.error("The download of %s failed.", repo, exc_info=error)
        raise StartupError(f"Could not download {repo} ({error!r}). {UNEXPLAINED}") from error
