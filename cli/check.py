"""`tapster check`: runs the self-check on the user's own model, and shows what it found."""

import asyncio
from collections import Counter

from tapster.cli.report import report
from tapster.native.errors import StartupError, TapsterError
from tapster.native.fidelity.cases import CASES, LEAST_CONTEXT
from tapster.native.fidelity.drift import HARMFUL_DRIFT, HIGH_DRIFT
from tapster.native.fidelity.probed import Outcome, Probed, Verdict
from tapster.proxy.config import Config
from tapster.proxy.serving.service import Service

_POLL_SECONDS = 0.2
_MEANINGS: dict[Verdict, str] = {
    "passed": "passed",
    "failed": "failed, so the mode auto does not splice such a change",
    "tie": "does not count, as the model could hardly choose",
    "void": "does not count, as the cold answer is wrong",
    "not spliced": "does not count, as it was not spliced",
}


def _describe(outcome: Outcome, verdict: Verdict) -> str:
    return (
        f"When {outcome.case}: {_MEANINGS[verdict]}.\n"
        f"  Right: {outcome.right!r}. Cold: {outcome.cold.strip()!r}. "
        f"Spliced: {outcome.spliced.strip()!r}."
    )


async def _probe(service: Service) -> Probed | None:
    """None if the model cannot be probed."""
    await service.models.start()
    async with service.models.using() as model:
        if not model.info.wants_probe:
            return None
        shown, probed = 0, Probed()
        while probed.next_case:
            await asyncio.sleep(_POLL_SECONDS)
            status = await model.status()
            if model.must_load_again or status.probe_failure:
                raise StartupError(f"The check did not finish. {status.probe_failure or ''}")
            probed = status.probed
            for pair in list(zip(probed.outcomes, probed.verdicts, strict=True))[shown:]:
                print(_describe(*pair), flush=True)
                shown += 1
        return probed


async def _run(config: Config, *, with_report: bool) -> int:
    service = Service(config, cache_folder=None)
    try:
        verdict, is_harmed = _sum_up(await _probe(service))
        if with_report:
            print(f"\n{await report(service, verdict)}")
        return int(is_harmed)
    except TapsterError as error:
        raise StartupError(str(error)) from error
    finally:
        await service.close()


def verdict_on(probed: Probed) -> tuple[str, bool]:
    """In words, and whether splicing harms the model."""
    said, drift = Counter(probed.verdicts), probed.drift or 0
    if drift > HARMFUL_DRIFT:
        return "splicing changes this model's replies too much, so the mode auto will not", True
    if said["failed"]:
        return "some changes mislead this model, and the mode auto will not splice those", True
    if said["passed"] < len(CASES):
        unknown = len(CASES) - said["passed"]
        return f"none, as {unknown} of the {len(CASES)} cases could not be judged", False
    if drift > HIGH_DRIFT:
        return "splicing shows on this model, so the mode auto will widen its seams", False
    return "splicing suits this model", False


def check(config: Config, *, with_report: bool) -> int:
    """Returns the command's exit code, which is 1 if splicing harms this model."""
    if config.models[0].backend:
        raise StartupError("Only a local model can be checked. Run this where the model runs.")
    cache = config.cache.model_copy(update={"idle_seconds": None, "mode": "auto"})
    config = config.model_copy(update={"cache": cache, "models": config.models[:1]})
    print("Comparing spliced answers with cold ones.", flush=True)
    return asyncio.run(_run(config, with_report=with_report))


def _sum_up(probed: Probed | None) -> tuple[str, bool]:
    if probed is None:
        print(
            "Nothing was checked. Either this model's cells cannot be moved, so that its replies "
            f"are always exact, or its context is under {LEAST_CONTEXT} tokens."
        )
        return "not run", False
    said = Counter(probed.verdicts)
    print(f"Answers: {said['passed']} right of {said['passed'] + said['failed']} that count.")
    if probed.drift is not None:
        print(
            f"Drift: {probed.drift:.3f} above the noise of {probed.noise:.3f}. That is how far "
            f"replies from moved text are from a full read, and up to {HIGH_DRIFT} is good."
        )
    if spliced := [outcome for outcome in probed.outcomes if outcome.moved_tokens]:
        speed = sum(o.cold_seconds for o in spliced) / sum(o.spliced_seconds for o in spliced)
        print(f"Speed: the first token came {speed:.1f} times as fast as cold.")
    verdict, is_harmed = verdict_on(probed)
    print(f"Verdict: {verdict}.")
    return verdict, is_harmed
