"""Pictures in the cache, for each way that a model reads them and remembers them."""

import base64
from functools import cache

import numpy as np
import pytest

from tapster.native import picture_tokens
from tapster.native.cache import gallery
from tapster.native.errors import PromptTooLong
from tapster.native.pictures import read_picture
from tapster.native.settings import ProjectorFile
from tests.support.other_packages import llama_server_program
from tests.support.rig import mean_kl
from tests.support.server import ServerProcess
from tests.support.tiny_projector import noise, write_tiny_projector

pytestmark = pytest.mark.slow

# A tile is read in any parts; in one step, looking both ways; or with positions on a grid.
PROJECTORS = {
    "llama": "qwen2vl_merger",
    "sliding-window": "gemma3",
    "m-rope": "qwen2vl_merger",
    "hybrid": "qwen2vl_merger",
}
PICTURES = [read_picture(noise(seed, 96, 64)) for seed in range(4)]
LARGE = read_picture(noise(9, 192, 160))
REPLY = [70, 71, 72]
SAME, OTHER = 1e-3, 0.01


def words(seed, length):
    return bytes(np.random.default_rng(seed).integers(97, 123, length).tolist()).decode()


def chat(pictures, lore="", news=""):
    turns = (f"{picture.mark}{words(n, 90)}<|im_end|>" for n, picture in enumerate(pictures))
    return f"{words(50, 60)}<|im_end|>{lore}<|im_end|>{words(51, 100)}{''.join(turns)}{words(52, 40)}<|im_end|>{news}:"


@pytest.fixture(scope="module")
def projector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("projectors")
    return cache(lambda kind: write_tiny_projector(folder / f"{kind}.gguf", PROJECTORS[kind]))


@pytest.fixture
def seeing(rig, projector):
    def open_rig(kind, **settings):
        settings.setdefault("cache", {"mode": "splice"})
        return rig(kind, projector=ProjectorFile(projector(kind)), **settings)

    return open_rig


def ask(engine, prompt, **fields):
    return engine.complete(prompt, forced=REPLY, pictures=(*PICTURES, LARGE), **fields)


def drift(engine, prompt, reply):
    return mean_kl(ask(engine, prompt, cache_mode="off").logprobs, reply.logprobs)


def encoded(engine):
    return engine.cache.pool.gallery.encoded_tiles


@pytest.mark.parametrize("kind", PROJECTORS)
def test_the_next_token_is_as_likely_as_in_llama_server(
    seeing, tiny_model, projector, tmp_path, kind
):
    # Releases of llama.cpp differ in how they scale a picture for Gemma, so it gets its own size.
    squares = [read_picture(noise(seed)) for seed in (0, 1)]
    shown = squares if PROJECTORS[kind] == "gemma3" else [PICTURES[0], LARGE]
    text = "Look: {} and then {} Well?"
    marked = text.format(*(picture.mark for picture in shown))
    reply = seeing(kind, batch_size=128).complete(marked, pictures=tuple(shown))
    flags = ("-m", tiny_model(kind), "--mmproj", projector(kind), "-c", 2048, "-t", 1, "-np", 1)
    with ServerProcess([llama_server_program(), *flags, "--no-warmup"], tmp_path) as peer:
        marker = peer.client.get("/props").json()["media_marker"]
        data = [base64.b64encode(picture.data).decode() for picture in shown]
        prompt = {"prompt_string": text.format(marker, marker), "multimodal_data": data}
        # Only a whole character has its probabilities listed.
        answer = peer.post(
            "/completion", prompt=prompt, n_predict=1, n_probs=10, grammar='root ::= "a"'
        )

    theirs = answer["completion_probabilities"][0]["top_logprobs"]
    ours = [reply.logprobs[0][token["id"]] for token in theirs]
    assert ours == pytest.approx([token["logprob"] for token in theirs], abs=0.03)
    assert reply.job.prompt.cells == answer["tokens_evaluated"]


@pytest.mark.parametrize("kind", PROJECTORS)
def test_two_pictures_of_one_size_are_never_confused(seeing, kind):
    engine = seeing(kind, cache={"mode": "exact"})
    prompts = [f"{words(1, 50)}{picture.mark}?" for picture in PICTURES[:2]]
    first, second, again = (ask(engine, prompt) for prompt in (*prompts, prompts[0]))

    assert mean_kl(first.logprobs, second.logprobs) > OTHER
    assert drift(engine, prompts[1], second) < SAME
    assert again.usage.evaluated_tokens == 1 and drift(engine, prompts[0], again) < SAME
    assert encoded(engine) == 2


@pytest.mark.parametrize("kind", PROJECTORS)
def test_a_chat_with_pictures_is_spliced_and_heals_with_none_encoded_again(seeing, kind):
    engine, shown = seeing(kind), [PICTURES[0], LARGE, PICTURES[1]]
    changed = chat(shown, words(7, 70), words(8, 50))
    ask(engine, chat(shown, words(6, 40)))
    spliced = ask(engine, changed)
    engine.heal()
    healed = ask(engine, changed)

    tokens = spliced.job.prompt.tokens
    moved = np.concatenate([tokens[start:stop] for start, stop in spliced.usage.moved_spans])
    assert len(picture_tokens.tiles(moved)) == 3
    assert healed.usage.exact_tokens == len(tokens) - 1
    assert drift(engine, changed, healed) < SAME
    assert encoded(engine) == 3


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "m-rope"])
def test_with_one_layer_a_splice_is_a_cold_run_wherever_the_change_falls(seeing, kind):
    engine, random = seeing(kind, layers=1), np.random.default_rng(3)
    parts = [words(20, 60), *(x for n, p in enumerate(PICTURES) for x in (p.mark, words(n, 30)))]
    moved = 0
    for turn in range(12):
        at = int(random.integers(1, len(parts)))
        change = [words(turn + 30, int(random.integers(1, 70))), PICTURES[turn % 4].mark, ""][
            turn % 3
        ]
        parts[at : at + turn % 2] = [change]
        prompt = "".join(parts) + "?"
        reply = ask(engine, prompt)
        moved += reply.usage.moved_tokens
        assert drift(engine, prompt, reply) < SAME
        for _ in range(turn % 4):
            engine.idle_step()

    assert moved > 500


def test_a_large_picture_keeps_its_cells_when_its_healing_is_broken_off(seeing):
    engine = seeing("m-rope", layers=1, ctx_size=1024)
    changed = chat([LARGE], words(7, 70))
    ask(engine, chat([LARGE]))
    ask(engine, changed)
    entry = engine.cache.store.entries[-1]
    while entry.tokens[entry.exact] >= 0:
        engine.heal_slice(64)

    assert engine.heal_slice(64, is_interrupted=True) == 0
    again = ask(engine, changed)
    assert again.usage.evaluated_tokens == 1 and drift(engine, changed, again) < SAME


@pytest.mark.parametrize("kind", PROJECTORS)
def test_after_a_restart_the_disk_spares_the_encoding(seeing, tmp_path, kind):
    prompt = chat(PICTURES[:2])
    with seeing(kind, folder=tmp_path) as engine:
        ask(engine, prompt)
        engine.write_to_disk()
    engine = seeing(kind, folder=tmp_path)
    reply = ask(engine, prompt)

    assert (reply.usage.evaluated_tokens, encoded(engine)) == (1, 0)
    assert drift(engine, prompt, reply) < SAME


def test_cells_from_another_projector_are_not_used(rig, tmp_path):
    prompt, counts = chat(PICTURES[:1]), []
    for seed in (0, 1):
        file = ProjectorFile(write_tiny_projector(tmp_path / "mmproj.gguf", seed=seed))
        with rig(projector=file, folder=tmp_path / "cache", cache={"mode": "exact"}) as engine:
            reply = ask(engine, prompt)
            counts.append(reply.usage.cached_tokens)
            engine.write_to_disk()

    assert counts == [0, picture_tokens.tiles(reply.job.prompt.tokens)[0][0]]


def test_pictures_that_memory_has_no_room_for_are_encoded_again(seeing, monkeypatch):
    monkeypatch.setattr(gallery, "RAM_BUDGET", 0)
    engine, changed = seeing("llama"), chat(PICTURES[:2], words(7, 70))
    for prompt in (chat(PICTURES[:2]), changed):
        # A job that is kept would keep its pictures.
        ask(engine, prompt).job.prompt = None
    engine.heal()

    assert engine.cache.store.entries[-1].exact < 200
    assert drift(engine, changed, ask(engine, changed, cache_mode="exact")) < SAME
    assert encoded(engine) == 4


def test_a_grid_of_cells_counts_whole_against_the_pool(seeing):
    engine = seeing("m-rope", ctx_size=1024, cache={"ram_mib": 0})
    prompts = [f"{words(n, 40)}{LARGE.mark}?" for n in range(4)]
    replies = [engine.submit(prompt, forced=REPLY, pictures=(LARGE,)) for prompt in prompts]
    engine.run()

    assert all(
        drift(engine, prompt, reply) < SAME for prompt, reply in zip(prompts, replies, strict=True)
    )
    with pytest.raises(PromptTooLong):
        ask(engine, f"{LARGE.mark * 3}?")


@pytest.mark.parametrize("kind", ["llama", "sliding-window", "m-rope"])
def test_a_cut_takes_a_tile_whole_or_not_at_all(seeing, kind):
    engine, prompt = seeing(kind, ctx_size=512), chat(PICTURES)
    whole = ask(engine, f"{PICTURES[0].mark}?").job.prompt.tokens
    ((start, stop),) = picture_tokens.tiles(whole)
    for limit in range(200, 500, 23):
        cut = ask(engine, prompt, cut_overflow=True, context_limit=limit).job.prompt

        assert cut.cells < limit
        assert {b - a for a, b in picture_tokens.tiles(cut.tokens)} <= {stop - start}
