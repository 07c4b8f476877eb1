"""Pictures with real weights: the answers, and what a chat's next turn costs."""

import pytest

from tests.support.server import tapster
from tests.support.smolvlm import SHAPES, quick_projector, showing, smolvlm

pytestmark = pytest.mark.slow

CARD = "You are Maren, who keeps the ferry at Alder Reach and has opinions on every painting that crosses the river."
OLD_LORE = "The guild of painters meets in the old granary, and lets nobody in who cannot mix a clean grey."
NEW_LORE = (
    "The harbour master has banned yellow paint since the great fire, when a lamp was taken for a "
    "lemon. Smugglers bring it upriver in jars marked as mustard, and sell it behind the chapel. "
    "Anyone who is caught with it must whitewash the lighthouse, alone, in the first week of winter."
)
QUESTION = (
    "Thank you. The buyer arrives on the evening boat and wants only one of the three for her hall, "
    "which is dark, narrow and hung with brown tapestries. Which would you send her, and why?"
)
# These pictures take an eighth of their usual tokens. The remarks make up for some of that, since
# a change among a chat's last 640 tokens gets a wider seam.
REMARKS = [
    " ".join(f"Crate {crate} came down from {place} on day {3 * crate}." for crate in range(1, 9))
    for place in ("the mill", "a workshop", "the abbey")
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("-m", smolvlm(), "--mmproj", quick_projector(), "-c", 2048, "--no-heal")
    with tapster(tmp_path_factory.mktemp("data"), *flags) as running:
        yield running


@pytest.mark.parametrize(("colour", "shape"), SHAPES[:2])
def test_it_names_the_colour_that_it_sees(server, colour, shape):
    message = showing(colour, shape, "What colour is the shape?")

    answer = server.post("/v1/chat/completions", messages=[message], temperature=0, max_tokens=12)

    assert colour in answer["choices"][0]["message"]["content"].lower()


def test_the_next_turn_with_three_pictures_and_changed_lore_costs_little_more_than_its_new_text(
    server,
):
    history = [
        turn
        for shape, remark in zip(SHAPES, REMARKS, strict=True)
        for turn in (
            showing(*shape, remark),
            {"role": "assistant", "content": f"I see a {' '.join(shape)}."},
        )
    ]

    def send(lore, turns):
        messages = [{"role": "system", "content": f"{CARD}\n{lore}"}, *turns]
        return server.post("/v1/chat/completions", messages=messages, max_tokens=1)["timings"]

    send(OLD_LORE, history[:-1])
    timings = send(NEW_LORE, [*history, {"role": "user", "content": QUESTION}])

    new_text = f"{NEW_LORE} {history[-1]['content']}<end_of_utterance>\nUser: {QUESTION}<end_of_utterance>\nAssistant:"
    new_tokens = len(server.post("/tokenize", content=new_text)["tokens"])
    assert timings["prompt_n"] <= 1.5 * new_tokens
    assert timings["cache_moved_n"] > 3 * 64
    assert server.log.count("Encoded a picture") == 3
