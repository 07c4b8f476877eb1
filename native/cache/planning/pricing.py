"""Tells how long a plan would make a request wait, and drops the runs that do not pay."""

from collections.abc import Sequence
from dataclasses import dataclass

from tapster.native.cache.planning.costs import Costs
from tapster.native.cache.planning.plan import Run, Source, Tier


@dataclass(frozen=True)
class Pricing:
    costs: Costs
    sources: Sequence[Source]
    prompt_length: int

    def of_run(self, run: Run) -> float:
        source, costs = self.sources[run.source], self.costs
        stays = costs.moves_in_pool or run.origin == run.target == 0
        if source.tier is Tier.POOL and stays:
            return 0
        # Cells that were moved before are still stored as they were first saved.
        is_moved = run.origin != run.target or run.origin + run.length > source.exact
        fetching = costs.fetching(
            run.length, is_moved=is_moved, is_on_disk=source.tier is Tier.DISK
        )
        return fetching + costs.saving(min(run.length, source.unsaved))

    def handicap(self, source: Source, tokens: int) -> int:
        """As many tokens as could be evaluated while these are fetched from it."""
        if source.tier is Tier.POOL and self.costs.moves_in_pool:
            return 0
        fetching = self.costs.fetching(tokens, is_moved=True, is_on_disk=source.tier is Tier.DISK)
        return self.costs.tokens_in(fetching)

    def _up_to_the_end_of(self, run: Run, start: int) -> float:
        gap = run.target - start
        # The run's window takes the place of the one before it, which is saved first.
        replaces_window = run.length > self.costs.sizes.window > 0
        return (
            self.costs.evaluating(gap) + replaces_window * self.costs.saving(gap) + self.of_run(run)
        )

    def wait(self, runs: Sequence[Run]) -> float:
        starts = [0, *(run.end for run in runs)]
        rest = self.costs.evaluating(self.prompt_length - starts[-1])
        return sum(map(self._up_to_the_end_of, runs, starts)) + rest

    def paying(self, runs: Sequence[Run], start: int) -> list[Run]:
        """Without a run, the text on both sides of it is evaluated together."""
        kept, evaluating = [], self.costs.evaluating
        for number, run in enumerate(runs, 1):
            stop = runs[number].target if number < len(runs) else self.prompt_length
            with_it = self._up_to_the_end_of(run, start) + evaluating(stop - run.end)
            if with_it < evaluating(stop - start):
                kept.append(run)
                start = run.end
        return kept
