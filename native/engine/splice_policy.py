"""Decides whether a request may be spliced, and how carefully."""

from tapster.native.cache.lease import Lease
from tapster.native.cache.planning.costs import UNTIMED, Costs
from tapster.native.cache.planning.plan import SpliceRules
from tapster.native.cache.planning.tuning import TUNING
from tapster.native.events import EDITS
from tapster.native.fidelity.audit import STOPPED, Audit
from tapster.native.fidelity.drift import SplicedReply
from tapster.native.request import CacheMode, EngineRequest, request_splice_ban


class SplicePolicy:
    def __init__(
        self, default_mode: CacheMode, model_ban: str | None, audit: Audit, noticed_seconds: float
    ) -> None:
        self._default_mode, self._model_ban = default_mode, model_ban
        self._audit, self._noticed_seconds = audit, noticed_seconds

    def mode(self, request: EngineRequest) -> CacheMode:
        return request.cache_mode or self._default_mode

    def ban(self, request: EngineRequest) -> str | None:
        mode = self.mode(request)
        if reason := self._model_ban or request_splice_ban(request, mode):
            return reason
        if mode == "auto" and request.is_one_of_many:
            return "the prompts of a batch are not one chat"
        return self._audit.ban if mode == "auto" else None

    def splices_cuts(self, mode: CacheMode) -> bool:
        is_trusted = self._audit.ban is None and "dropped" not in self._audit.probed.failed_kinds
        return self._model_ban is None and (mode == "splice" or is_trusted)

    def cuts_in_steps(self, request: EngineRequest) -> bool:
        mode = self.mode(request)
        # With the cache off, a rarer cut would save nothing.
        return mode != "off" and bool(self.ban(request) or not self.splices_cuts(mode))

    def follow(self, request: EngineRequest, lease: Lease) -> None:
        """Sets up the audit of a reply that somebody has asked for."""
        if lease.moved_spans:
            lease.entry.spliced_reply = SplicedReply(is_judged=self.mode(request) == "auto")
        elif lease.no_splice_reason == STOPPED:
            self._audit.record_exact_reply()

    def rules(self, request: EngineRequest, costs: Costs) -> SpliceRules:
        if self.mode(request) != "auto":
            return SpliceRules(self.ban(request), costs)
        noticed = 0 if costs is UNTIMED else self._noticed_seconds
        least_seam = TUNING.wide_seam if self._audit.wants_wide_seams else 0
        barred = self._audit.probed.failed_kinds.union(EDITS)
        return SpliceRules(self.ban(request), costs, noticed, least_seam, barred=barred)
