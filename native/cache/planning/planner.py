"""Decides which stored tokens a prompt reuses. Sources come newest first, and ties go to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tapster.native.arrays import Tokens, shared_prefix_length
from tapster.native.cache.planning.echoes import Span, echoes, without
from tapster.native.cache.planning.matching import Match, WindowIndex, without_overlap
from tapster.native.cache.planning.plan import Plan, Run, Source, SpliceRules, Tier, last_end
from tapster.native.cache.planning.pricing import Pricing
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.picture_tokens import whole_tiles

NO_END = "no long run of the shared text ends where the model can go on from"
TOO_SMALL = f"it would save under {TUNING.least_saving} tokens"
UNNOTICED = "on this machine it would save no wait that you would notice"
OTHER_CHAT = "the shared text is too small a part of any one stored chat"


class _Candidate(NamedTuple):
    """A match that may become a run. The one with the least difference is the best."""

    difference: int
    source: int
    match: Match
    # Whether it follows a change among the last messages.
    is_late: bool


def plan_reuse(prompt: Tokens, sources: Sequence[Source], rules: SpliceRules) -> Plan:
    pricing = Pricing(rules.costs, sources, len(prompt))
    # The cache holds no logits, so the last token always runs again.
    shared = [shared_prefix_length(source.tokens, prompt[:-1]) for source in sources]
    exact = _exact_plan(pricing, shared)
    if exact.reused == len(prompt) - 1:
        return exact
    usable = [last_end(source.ends, length) for source, length in zip(sources, shared, strict=True)]
    prefix = _extend_prefix(exact.runs, pricing, usable)
    start = prefix[-1].end if prefix else 0
    is_repeat = start == len(prompt) - 1
    candidates, reason = ([], None) if is_repeat else _candidates(prompt, pricing, shared, start)
    found = _moved_runs(prompt, sources, candidates, start, rules)
    spare = rules.costs.tokens_in(rules.noticed_seconds - pricing.wait((*prefix, *found)))
    moved = pricing.paying(_outside_pictures(_with_wider_seams(found, rules, spare), prompt), start)
    edges = (*sorted(shared)[-1:], *_edges(sources, candidates))
    exact, spliced = replace(exact, edges=edges), Plan((*prefix, *moved), exact.exact, edges=edges)
    saving = spliced.reused - exact.reused
    is_noticed = pricing.wait(exact.runs) - pricing.wait(spliced.runs) > rules.noticed_seconds
    if is_repeat or (is_noticed and saving >= TUNING.least_saving):
        return replace(exact, no_splice_reason=rules.ban) if rules.ban else spliced
    if saving or found:
        reason = reason or (TOO_SMALL if is_noticed else UNNOTICED)
    is_stuck = any(sources[candidate.source].ends is not None for candidate in candidates)
    return replace(exact, no_splice_reason=reason or (NO_END if is_stuck else None))


def _exact_plan(pricing: Pricing, shared: Sequence[int]) -> Plan:
    sources = pricing.sources
    lengths = [
        last_end(source.ends, min(length, source.exact))
        for source, length in zip(sources, shared, strict=True)
    ]
    if any(source.ends is not None for source in sources):
        runs = _extend_prefix((), pricing, lengths)
    else:
        # Cells that are in the pool already need no copy, even if another source goes further.
        pooled = [
            length if source.tier is Tier.POOL else 0
            for source, length in zip(sources, lengths, strict=True)
        ]
        runs = _extend_prefix(_extend_prefix((), pricing, pooled), pricing, lengths)
    return Plan(runs, runs[-1].end if runs else 0)


def _extend_prefix(
    runs: tuple[Run, ...], pricing: Pricing, lengths: Sequence[int]
) -> tuple[Run, ...]:
    start = runs[-1].end if runs else 0
    choices = [
        (*runs[:-1], replace(runs[-1], length=length - runs[-1].target))
        if runs and runs[-1].source == number
        else (*runs, Run(number, start, start, length - start))
        for number, length in enumerate(lengths)
        if length > start
    ]
    choices.sort(key=lambda choice: pricing.sources[choice[-1].source].tier)
    return min([*choices, runs], key=pricing.wait)


def _candidates(
    prompt: Tokens, pricing: Pricing, shared: Sequence[int], start: int
) -> tuple[list[_Candidate], str | None]:
    """The best first. If shared text is refused, also the reason."""
    index = WindowIndex(prompt)
    remainder = len(prompt) - start
    candidates: list[_Candidate] = []
    most_matched = 0
    for number, source in enumerate(pricing.sources):
        # What it shares ahead of `start` is not needed, but shows how alike the two chats are.
        matches = index.matches(source.tokens, source.anchors, min(start, shared[number]))
        needed = without_overlap(matches, start)
        matched = sum(match.length for match in needed)
        most_matched = max(most_matched, matched)
        # Cells from another chat would carry that chat's words into this one.
        if 4 * matched >= remainder:
            ahead = sum(match.length for match in matches) - matched
            handicap = pricing.handicap(source, remainder)
            candidates += [
                each._replace(difference=each.difference + handicap)
                for each in _ranked(number, source, needed, shared[number], ahead, prompt)
            ]
    if 2 * most_matched < remainder or not candidates:
        return [], OTHER_CHAT if most_matched >= TUNING.least_saving else None
    return sorted(candidates), None


def _moved_runs(
    prompt: Tokens,
    sources: Sequence[Source],
    candidates: list[_Candidate],
    start: int,
    rules: SpliceRules,
) -> list[Run]:
    usable = [each for each in candidates if not (rules.is_thorough and each.is_late)]
    runs = _claim(usable, sources, start, prompt)
    changes = _changes([candidate.match for candidate in candidates], start)
    pieces = (_ended(run, sources) for run in without(runs, echoes(prompt, changes, runs)))
    kept = [run for run in pieces if run.length > 0]
    cost = sum(run.length for run in runs) - sum(run.length for run in kept)
    return kept if cost <= TUNING.most_for_echoes else runs


def _ended(run: Run, sources: Sequence[Source]) -> Run:
    return replace(
        run, length=last_end(sources[run.source].ends, run.origin + run.length) - run.origin
    )


def _with_wider_seams(runs: list[Run], rules: SpliceRules, spare: int) -> list[Run]:
    extra = min(
        TUNING.wide_seam - TUNING.seam,
        max(rules.least_seam - TUNING.seam, spare // max(1, len(runs)), 0),
    )
    wider = (Run(r.source, r.origin + extra, r.target + extra, r.length - extra) for r in runs)
    return [run for run in wider if run.length > 0]


def _outside_pictures(runs: list[Run], prompt: Tokens) -> list[Run]:
    """A seam that reaches into a tile takes all of it, if the tile cannot be read in parts."""
    entered = [
        (start, stop)
        for start, stop in whole_tiles(prompt)
        if any(start < run.target < stop for run in runs)
    ]
    return without(runs, entered)


def _edges(sources: Sequence[Source], candidates: list[_Candidate]) -> list[int]:
    """Where the best source's matches stop, although it goes on."""
    return [
        match.target + match.length
        for _, number, match, _ in candidates
        if number == candidates[0].source
        and match.origin + match.length < len(sources[number].tokens)
    ]


def _changes(matches: list[Match], start: int) -> list[Span]:
    """The text that no source holds, ahead of each match."""
    changes = []
    for target, _, length in sorted(matches):
        if target >= start:
            changes.append((start, target))
        start = max(start, target + length)
    return changes


def _ranked(
    number: int, source: Source, matches: list[Match], shared: int, ahead: int, prompt: Tokens
) -> list[_Candidate]:
    """Ranks each match by how many tokens before it differ between the source and the prompt.

    The two share a prefix of `shared` tokens, and `ahead` more before the first of the matches.
    """
    candidates = []
    alike = shared + ahead
    common = alike + sum(match.length for match in matches)
    # A short chat may lose more lore than it has text. An excerpt of a chat opens differently.
    is_same_chat = shared >= TUNING.least_opening and common >= TUNING.same_chat_share * len(prompt)
    for match in matches:
        foreign, missing = max(0, match.origin - alike), max(0, match.target - alike)
        if foreign <= common or is_same_chat:
            is_late = _follows_late_change(match, source, prompt)
            handicap = TUNING.late_handicap if is_late else 0
            if match.origin + match.length > source.exact:
                handicap += TUNING.inexact_handicap
            candidates.append(_Candidate(foreign + missing + handicap, number, match, is_late))
        alike += match.length
    return candidates


def _follows_late_change(match: Match, source: Source, prompt: Tokens) -> bool:
    if len(prompt) - match.target > TUNING.late:
        return False
    # A source may hold these very messages, and differ only in how many dropped out.
    before = source.tokens[: match.origin][::-1][: TUNING.late_seam], prompt[: match.target][::-1]
    return shared_prefix_length(*before) < TUNING.late_seam


def _claim(
    candidates: list[_Candidate], sources: Sequence[Source], start: int, prompt: Tokens
) -> list[Run]:
    """Each candidate, best first, takes the parts of the prompt that no better one took."""
    runs = []
    gaps = [(start, len(prompt) - TUNING.tail)]
    for _, number, (target, origin, length), is_late in candidates:
        left = []
        for gap_start, gap_stop in gaps:
            low, high = max(gap_start, target), min(gap_stop, target + length)
            high = last_end(sources[number].ends, origin + high - target) + target - origin
            first = max(low + TUNING.seam, target + (TUNING.late_seam if is_late else 0))
            if high - low < TUNING.shortest_run or first >= high:
                left.append((gap_start, gap_stop))
                continue
            runs.append(Run(number, origin + first - target, first, high - first))
            left += [(gap_start, low), (high, gap_stop)]
        gaps = [(low, high) for low, high in left if high - low >= TUNING.shortest_run]
    return sorted(runs, key=lambda run: run.target)
