"""`tapster check`: how close spliced replies come to cold ones on the user's own model."""

import math
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tapster.native.cache.audit import HARMFUL_DRIFT, HIGH_DRIFT
from tapster.native.errors import StartupError
from tapster.presets.settings.forms import Json
from tapster.proxy.api import Model
from tapster.proxy.config import Config
from tapster.proxy.serving.embedders import Embedders
from tapster.proxy.serving.service import Service

_SECONDS, _FEWEST_CASES = 180, 3
_TURNS, _REPLY_TOKENS, _ALTERNATIVES = 26, 8, 20
_LEAST_AGREEMENT = 0.8
_NAMES = ("Bram", "Tilda", "Corwin", "Ysolde", "Hanne", "Mara")
_ERRANDS = ("mend the nets", "count the barrels", "fetch the doctor", "sell the old mare")
_PLACES = ("mill", "harbour", "chapel", "orchard", "north gate", "ferry")
_CARD = "You are Odile, who keeps the inn at the ford. You answer briefly, and you forget nothing."
_FACT = "By the way, the key to the cellar is painted {}."
Chat = list[Json]


@dataclass(frozen=True)
class _Result:
    agrees: bool
    drift: float
    cold_seconds: float
    spliced_seconds: float


def _chat(notes: dict[int, str]) -> Chat:
    """`notes` adds a sentence to the messages with these numbers. The card's is 0."""
    chance, texts = random.Random(0), [_CARD]
    for _ in range(_TURNS):
        name, errand, place = (chance.choice(words) for words in (_NAMES, _ERRANDS, _PLACES))
        texts.append(f"{name} went to the {place} on day {chance.randrange(90)} to {errand}.")
    roles = ["system", *["user", "assistant"] * (_TURNS // 2), "user", "assistant"]
    texts += ["What colour is the key to the cellar?", "The key to the cellar is painted"]
    return [
        {"role": role, "content": f"{text} {notes.get(number, '')}".strip()}
        for number, (role, text) in enumerate(zip(roles, texts, strict=True))
    ]


def _cases() -> Iterator[tuple[str, Chat, Chat]]:
    """Each is a chat, and the same chat after a change."""
    red, blue = _FACT.format("red"), _FACT.format("blue")
    for at, place in ((0, "the card"), (3, "an early message"), (9, "a later message")):
        yield f"a fact is changed in {place}", _chat({at: red}), _chat({at: blue})
        yield f"a fact is removed from {place}", _chat({at: red}), _chat({})
        yield f"a fact is put into {place}", _chat({}), _chat({at: blue})


def _ask(model: Model, chat: Chat, mode: str, tokens: int = _REPLY_TOKENS) -> Json:
    fields: Json = {"logprobs": True, "top_logprobs": _ALTERNATIVES, "enable_thinking": False}
    return model.create_chat_completion(
        chat,
        stream=False,
        cache_mode=mode,
        max_tokens=tokens,
        temperature=0,
        ignore_eos=True,
        **fields,
    )


def _divergence(cold: Json, spliced: Json) -> float:
    """Over the tokens that both list, with all others counted as one."""
    first, second = (
        {t["id"]: math.exp(t["logprob"]) for t in s["top_logprobs"]} for s in (cold, spliced)
    )
    pairs = [(first[token], second[token]) for token in first.keys() & second.keys()]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(0, sum(p * math.log(p / max(q, 1e-6)) for p, q in pairs if p > 0))


def _run_case(model: Model, number: int, before: Chat, after: Chat) -> _Result | str:
    """Gives the reason if the cache did not splice."""
    # Its own opening keeps each case from finding an exact copy that another has left.
    before, after = (
        [chat[0] | {"content": f"{number}. {chat[0]['content']}"}, *chat[1:]]
        for chat in (before, after)
    )
    _ask(model, before, "exact", 0)
    spliced, cold = _ask(model, after, "splice"), _ask(model, after, "off")
    if not spliced["timings"]["cache_moved_n"]:
        return str(spliced["timings"]["no_splice_reason"])
    drifts = []
    exact, own = (answer["choices"][0]["logprobs"]["content"] for answer in (cold, spliced))
    for exact_step, own_step in zip(exact, own, strict=False):
        drifts.append(_divergence(exact_step, own_step))
        # From here on, the two replies are about different texts.
        if exact_step["id"] != own_step["id"]:
            break
    seconds = (answer["timings"]["prompt_ms"] / 1000 for answer in (cold, spliced))
    return _Result(exact[0]["id"] == own[0]["id"], statistics.fmean(drifts), *seconds)


def _measure(model: Model) -> list[_Result]:
    results, deadline = list[_Result](), time.monotonic() + _SECONDS
    for number, (name, before, after) in enumerate(_cases()):
        if len(results) >= _FEWEST_CASES and time.monotonic() > deadline:
            break
        result = _run_case(model, number, before, after)
        if isinstance(result, str):
            print(f"  {name}: not spliced, as {result}", flush=True)
        else:
            answer = "the same answer" if result.agrees else "another answer"
            print(f"  {name}: {answer}, drift {result.drift:.3f}", flush=True)
            results.append(result)
    return results


def check(config: Config) -> int:
    """Returns the command's exit code, which is 1 if splicing harms this model."""
    if config.models[0].backend:
        raise StartupError("Only a local model can be checked. Run this where the model runs.")
    # Healing between two requests would hide the splice.
    cache = config.cache.model_copy(update={"idle_seconds": 0, "mode": "splice"})
    config = config.model_copy(
        update={"cache": cache, "models": config.models[:1]}
        | dict.fromkeys(("embedding_model", "reranker_model"))
    )
    with Model(Service(config, cache_folder=None), Embedders(config)) as model:
        print("Comparing spliced replies with cold ones:", flush=True)
        results = _measure(model)
    if not results:
        print("Nothing was spliced, so this model's replies are exact.")
        return 0
    agreed, drift = sum(r.agrees for r in results), statistics.fmean(r.drift for r in results)
    speed = sum(r.cold_seconds for r in results) / sum(r.spliced_seconds for r in results)
    print(f"Recall: {agreed} of {len(results)} answers were the same as a cold run's.")
    print(f"Drift: {drift:.3f} as a mean KL divergence, where up to {HIGH_DRIFT} is good.")
    print(f"Speed: the first token came {speed:.1f} times as fast as cold.")
    if drift > HARMFUL_DRIFT:
        print("Verdict: splicing changes this model's replies too much. Use --cache-mode exact.")
        return 1
    is_good = drift <= HIGH_DRIFT and agreed >= _LEAST_AGREEMENT * len(results)
    caution = "splicing shows on this model. If its replies seem off, use --cache-mode exact"
    print(f"Verdict: {'splicing suits this model' if is_good else caution}.")
    return 0
