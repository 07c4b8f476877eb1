"""A repo's quants, and how each would fit. Only their headers are downloaded for that."""

import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from tapster.native.errors import RequestError, StartupError, TapsterError
from tapster.native.loading.split_files import parts_of
from tapster.native.memory import Fit
from tapster.native.sparse_files import write_sparse
from tapster.proxy.download import Unreachable
from tapster.proxy.models.files import gguf_names, hub
from tapster.proxy.models.files.hub_cache import Listing
from tapster.proxy.models.finding import find_apart
from tapster.proxy.models.shelf import id_of

# Below three bits a model writes so much worse that a slower one is the better choice.
_TOO_COARSE = ("Q1", "Q2", "IQ1", "IQ2", "TQ")


@dataclass(eq=False)
class Quant:
    listing: Listing
    # The model's first part.
    file: str
    projector: str | None
    # Neither is set until it has been measured.
    fit: Fit | None = None
    problem: str | None = None

    @property
    def path(self) -> Path:
        return self.listing.snapshot / self.file

    @property
    def id(self) -> str:
        return id_of(self.path)

    @property
    def name(self) -> str:
        return gguf_names.model_name(self.file)

    @property
    def files(self) -> list[str]:
        return [*parts_of(self.file), *filter(None, [self.projector])]

    @property
    def size(self) -> int:
        return sum(self.listing.sizes.get(name, 0) for name in self.files)

    async def dry_run(self, run: Callable[[Path], Awaitable[Fit]]) -> Fit:
        """`run` gets files that have the real headers and lengths, and no weights."""
        with tempfile.TemporaryDirectory(prefix="tapster-", ignore_cleanup_errors=True) as folder:
            return await run(await find_apart(partial(self._write_hollow, Path(folder))))

    def _write_hollow(self, folder: Path) -> Path:
        for name in self.files:
            if not (size := self.listing.sizes.get(name)):
                raise StartupError(f"{self.listing.repo} lacks {name}, or does not give its size.")
            # Only its size is asked for.
            header = b"" if name == self.projector else _header(self, name)
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                write_sparse(folder / name, header, size)
            except OSError as error:
                raise StartupError(f"Its fit cannot be worked out in {folder}: {error}.") from error
        return folder


@lru_cache(maxsize=2)
def _header(quant: Quant, name: str) -> bytes:
    """A quant is measured again for each change to its settings."""
    return hub.fetch_header(quant.listing, name)


class Repo:
    def __init__(self, listing: Listing) -> None:
        self.name, files = listing.repo, [*listing.files]
        if not (models := gguf_names.list_models(files)):
            gguf_names.refuse_pieces(files, self.name)
            raise RequestError(
                f"{self.name} has no GGUF model. Search for its name, which finds the GGUFs that "
                "others have made of it."
            )
        # The best first.
        self._quants = [
            Quant(listing, model, gguf_names.choose_projector(files, model, is_repo=True))
            for model in gguf_names.by_preference(models)
        ]

    @property
    def quants(self) -> list[Quant]:
        return sorted(self._quants, key=lambda quant: quant.size)

    @property
    def is_measured(self) -> bool:
        return all(quant.fit or quant.problem for quant in self._quants)

    def _candidates(self) -> list[Quant]:
        usual = self._quants[0]
        return [
            quant
            for quant in self._quants
            if quant is usual
            or (
                quant.size < usual.size
                and not (gguf_names.quant_of(quant.file) or "").startswith(_TOO_COARSE)
            )
        ]

    @property
    def recommended(self) -> Quant | None:
        """The best that fits whole, or else the best that runs. None until that is known."""
        candidates = self._candidates()
        for quant in candidates:
            if not (quant.fit or quant.problem):
                return None
            if quant.fit and quant.fit.is_whole:
                return quant
        ordered = [*candidates, *self._quants] if self.is_measured else candidates
        return next((q for q in ordered if q.fit and not q.fit.exceeds_ram), None)

    async def measure(self, dry_run: Callable[[Quant], Awaitable[Fit]]) -> None:
        for quant in dict.fromkeys([*self._candidates(), *self._quants]):
            try:
                quant.fit = await dry_run(quant)
            except Unreachable as error:
                self.give_up(error)
                return
            except TapsterError as error:
                quant.problem = str(error)

    def give_up(self, error: TapsterError) -> None:
        for quant in self._quants:
            quant.problem = quant.problem or (None if quant.fit else str(error))
