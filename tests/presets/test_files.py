import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.errors import RequestError
from tapster.presets.files.library import SHIPPED
from tapster.presets.files.names import file_stem
from tests.support.fuzzing import (
    tries,
)

MAREN = {"prompt": "Hi\nMaren:"}


def test_the_files_values_win_and_its_defaults_fill_gaps(home):
    home.write("samplers/warm.toml", "temperature = 1.2\ntop_k = 7\nmin_p = 0.2")
    home.write(
        "characters/maren.toml",
        'sampler = "warm"\nstop = "\\n{{user}}:"\nuser = "Robin"\n'
        '[sampling]\ntop_k = 9\nbanned_strings = ["a b"]\n[defaults]\nmin_p = 0.3\ntop_p = 0.4',
    )

    request = home.prepare(
        **MAREN, temperature=0.1, top_k=1, min_p=0.5, stop=["{{char}}!"], banned_strings=["c d"]
    ).request

    sampling = request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.min_p, sampling.top_p) == (
        1.2,
        9,
        0.5,
        0.4,
    )
    assert request.stop == ("Maren!", "\nRobin:")
    assert sampling.banned_phrases == ("c d", "a b")


def test_the_default_file_lies_under_every_request(home):
    home.write("characters/default.toml", "[sampling]\ntop_k = 5\ntop_p = 0.5")
    home.write("characters/maren.toml", "[sampling]\ntop_k = 6")

    nobody, maren = home.prepare(prompt="Default:"), home.prepare(**MAREN)

    assert (nobody.preset, nobody.request.sampling.top_k) == ("default", 5)
    assert (maren.request.sampling.top_k, maren.request.sampling.top_p) == (6, 0.5)


@pytest.mark.parametrize(
    ("typo", "said"),
    [
        (
            "[sampling]\nmax_tokns = 2",
            "sampling: max_tokns is not a key here. The nearest is max_tokens",
        ),
        ("nmae = 'a'", "nmae is not a key here. The nearest is name"),
        (
            "[rules]\nletters = true",
            "rules: letters is not a key here. The nearest is letter_by_letter",
        ),
        ("[sampling]\ntop_p = 2", "sampling: top_p: must be at most 1"),
        ("format = 'chatlm'", "format: there is no 'chatlm'. The nearest is chatml"),
        ("name = ", "Invalid value"),
        ("name = 'é'".encode("cp1252"), "it is not UTF-8"),
    ],
)
def test_a_change_is_picked_up_and_a_typo_leaves_the_last_good_version(home, caplog, typo, said):
    served = []
    for text in ("[sampling]\nmax_tokens = 1", typo, "[sampling]\nmax_tokens = 3"):
        path = home.write("characters/maren.toml", text)
        served += [home.prepare(**MAREN).request.max_tokens for _ in range(2)]

    assert served == [1, 1, 1, 1, 3, 3]
    assert caplog.text.count(f"{path}: {said}") == 1


def test_a_file_that_never_was_good_tells_whoever_asks_for_it(home):
    home.write("characters/maren.toml", "crad = 'x'")

    assert home.prepare(**MAREN).preset is None
    with pytest.raises(RequestError, match=r"maren\.toml: crad .* card"):
        home.prepare(**MAREN, model="character/maren")


def test_a_file_as_people_save_it_reads_like_a_clean_one(home):
    home.write(
        "characters/Maren.TOML",
        '\ufeffName = " Maren"\r\nLorebooks = [""]\r\nstop = ""\r\n'
        '[Sampling]\r\nMax-Tokens = "200"\r\ntop_k = ""',
    )

    assert home.prepare(**MAREN).request.max_tokens == 200


def test_everything_shipped_loads(home):
    problems = [
        file_set.problem(path)
        for file_set in home.library.file_sets.values()
        for path in file_set.paths().values()
    ]

    assert problems == [None] * len(list(SHIPPED.glob("*/*")))
    assert home.library.preset(["simple-proxy", "pell-hartwick"]).card.lore


def assert_is_safe(stem):
    assert regex.fullmatch(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}-]*", stem) and len(stem.encode()) < 200
    assert stem not in ("con", "nul", "com1", "lpt2")
    assert file_stem(stem) == stem


@tries(500)
@given(st.text(st.characters(max_codepoint=0x3000), max_size=12))
def test_any_name_gives_a_safe_file_name(name):
    assert_is_safe(file_stem(name))


def test_reserved_and_long_names_give_safe_file_names_and_others_stay_apart():
    names = ["CON", "nul", "com1", "LPT²", "..", "", "a/../b", "a\\b:c*?", "x" * 400, "猫" * 400, "🦊", "🐺"]  # fmt: skip
    names += ["Ann " * 15 + "x" * length for length in range(4)] + ["a" * 40 + " b" * 10]

    for name in names:
        assert_is_safe(file_stem(name))
    assert file_stem("कुल") != file_stem("काली")
    assert file_stem("🦊") != file_stem("🐺")
    assert file_stem("Zoë O'Hara") == "zoë-o-hara"
